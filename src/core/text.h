#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace stoker {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

constexpr bool is_utf8_continuation(char byte) { return (byte & 0xC0) == 0x80; }

void append_utf8(char32_t character, std::string& text);

// Replaces whatever is not valid UTF-8 with U+FFFD, as Python's errors="replace" does.
std::string repair_utf8(std::string_view bytes);

// The length of the longest prefix that does not stop in the middle of a character.
size_t complete_utf8_prefix(std::string_view bytes);

// ASCII letters only.
std::string lower_case(std::string_view text);

// Turns a stream of bytes into valid UTF-8 with LF line ends and no byte order mark. It reads
// UTF-8, and UTF-16 or UTF-32 after a mark, and gives the same text wherever the stream is cut.
class TextDecoder {
 public:
  // UTF-16 without a mark cannot be told from 16-bit numbers, so it is read only where something
  // else, such as the file's name, says that the bytes are text.
  explicit TextDecoder(bool known_to_be_text = true) : known_to_be_text_(known_to_be_text) {}

  // Appends to `text`. `last` marks the end of the stream.
  void decode(std::string_view bytes, bool last, std::string& text);

  // How many invalid sequences have become U+FFFD.
  int64_t replaced() const { return replaced_; }

 private:
  void choose_encoding();
  void use_wide(const char* encoding, size_t unit_bytes);
  size_t decode_wide(std::string_view bytes, bool last, std::string& text);
  void unify_line_ends(std::string& text, size_t from);

  bool known_to_be_text_;
  std::string pending_;
  size_t unit_bytes_ = 0;            // 0 until the encoding is known
  std::shared_ptr<void> converter_;  // iconv's, for UTF-16 and UTF-32
  bool after_return_ = false;
  int64_t replaced_ = 0;
};

std::string decode_text(std::string_view bytes);

}  // namespace stoker
