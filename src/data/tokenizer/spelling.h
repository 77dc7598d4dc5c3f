#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/text.h"

// How the vocabulary of a tokenizer.json spells the bytes that its tokens stand for.
namespace stoker {

// A byte-level one spells each byte as a printable character: itself, or one from U+0100 on.
class ByteSpelling {
 public:
  ByteSpelling() {
    char32_t spare = 256;
    bytes_.fill(-1);
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 127) || (byte > 160 && byte != 173);
      characters_[byte] = printable ? byte : spare++;
      bytes_[characters_[byte]] = static_cast<int16_t>(byte);
    }
  }

  std::string spell(std::string_view bytes) const {
    std::string spelling;
    for (const char byte : bytes) append_utf8(characters_[static_cast<uint8_t>(byte)], spelling);
    return spelling;
  }

  // Text that is no such spelling stands for itself.
  std::string read(const std::string& spelling) const {
    std::string bytes;
    for (size_t i = 0; i < spelling.size(); ++i) {
      size_t character = static_cast<uint8_t>(spelling[i]);
      if (character >= 0xE0) return spelling;
      if (character >= 0x80) character = (character & 0x1F) << 6 | (spelling[++i] & 0x3F);
      if (character >= bytes_.size() || bytes_[character] < 0) return spelling;
      bytes += static_cast<char>(bytes_[character]);
    }
    return bytes;
  }

 private:
  std::array<char32_t, 256> characters_{};
  std::array<int16_t, 324> bytes_{};
};

// Any other spells them as text, with marks for the spaces between words.
struct PieceSpelling {
  std::string space = "\u2581";
  bool byte_fallback = false;  // <0x0A> is that byte
  bool spaced_words = false;   // a space precedes each piece that lacks `inner_prefix`
  std::string inner_prefix;
  std::string word_suffix;

  std::string with_spaces(std::string piece) const {
    for (size_t at = 0; !space.empty() && (at = piece.find(space, at)) != std::string::npos;) {
      piece.replace(at++, space.size(), " ");
    }
    return piece;
  }

  std::string read(const std::string& piece) const {
    if (byte_fallback && piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>')) {
      uint8_t byte = 0;
      std::from_chars(&piece[3], &piece[5], byte, 16);
      return {static_cast<char>(byte)};
    }
    if (!inner_prefix.empty() && piece.starts_with(inner_prefix)) {
      return piece.substr(inner_prefix.size());
    }
    if (!word_suffix.empty() && piece.ends_with(word_suffix)) {
      return piece.substr(0, piece.size() - word_suffix.size()) + " ";
    }
    return spaced_words ? " " + piece : with_spaces(piece);
  }
};

}  // namespace stoker
