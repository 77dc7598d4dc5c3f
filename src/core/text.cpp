#include "core/text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

constexpr size_t kSniffedBytes = 256;

struct Sequence {
  size_t length;  // of the character, or of as much of its start as was valid
  bool valid;
  bool cut;  // the bytes ran out
};

// `bytes` starts with a byte that is not ASCII.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, false, false};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, false, true};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (i == 1 ? byte < low || byte > high : !is_utf8_continuation(bytes[i])) {
      return {i, false, false};
    }
  }
  return {length, true, false};
}

size_t skip_ascii(std::string_view bytes, size_t at) {
  for (uint64_t word = 0; at + sizeof(word) <= bytes.size(); at += sizeof(word)) {
    std::memcpy(&word, bytes.data() + at, sizeof(word));
    if ((word & 0x8080808080808080) != 0) break;
  }
  while (at < bytes.size() && (bytes[at] & 0x80) == 0) ++at;
  return at;
}

// Returns the number of replacements.
int64_t append_repaired(std::string_view bytes, std::string& text) {
  int64_t replaced = 0;
  size_t copied = 0;
  for (size_t at = skip_ascii(bytes, 0); at < bytes.size(); at = skip_ascii(bytes, at)) {
    const Sequence sequence = first_sequence(bytes.substr(at));
    if (!sequence.valid) {
      text.append(bytes.substr(copied, at - copied));
      append_utf8(kReplacementCharacter, text);
      copied = at + sequence.length;
      ++replaced;
    }
    at += sequence.length;
  }
  text.append(bytes.substr(copied));
  return replaced;
}

}  // namespace

void append_utf8(char32_t character, std::string& text) {
  constexpr std::array<uint8_t, 4> kLeads{0x00, 0xC0, 0xE0, 0xF0};
  int following = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLeads[following] | character >> (6 * following));
  while (following-- > 0) text += static_cast<char>(0x80 | (character >> (6 * following) & 0x3F));
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  append_repaired(bytes, text);
  return text;
}

size_t complete_utf8_prefix(std::string_view bytes) {
  for (size_t back = 1; back <= std::min<size_t>(3, bytes.size()); ++back) {
    const size_t at = bytes.size() - back;
    if (!is_utf8_continuation(bytes[at])) {
      return first_sequence(bytes.substr(at)).cut ? at : bytes.size();
    }
  }
  return bytes.size();
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

void TextDecoder::decode(std::string_view bytes, bool last, std::string& text) {
  pending_ += bytes;
  if (unit_bytes_ == 0) {
    if (pending_.size() < kSniffedBytes && !last) return;
    choose_encoding();
  }
  const size_t from = text.size();
  size_t used = 0;
  if (unit_bytes_ == 1) {
    used = last ? pending_.size() : complete_utf8_prefix(pending_);
    replaced_ += append_repaired(std::string_view(pending_).substr(0, used), text);
  } else {
    used = decode_wide(pending_, last, text);
  }
  pending_.erase(0, used);
  unify_line_ends(text, from);
}

void TextDecoder::choose_encoding() {
  const auto drop_mark = [&](std::string_view mark) {
    const bool found = pending_.starts_with(mark);
    if (found) pending_.erase(0, mark.size());
    return found;
  };
  unit_bytes_ = 1;
  if (drop_mark("\xFF\xFE\0\0"sv)) return use_wide("UTF-32LE", 4);
  if (drop_mark("\0\0\xFE\xFF"sv)) return use_wide("UTF-32BE", 4);
  if (drop_mark("\xFF\xFE")) return use_wide("UTF-16LE", 2);
  if (drop_mark("\xFE\xFF")) return use_wide("UTF-16BE", 2);
  if (drop_mark("\xEF\xBB\xBF") || !known_to_be_text_) return;
  // Without a mark, UTF-16 shows in its ASCII characters, whose zero bytes all fall on one side.
  const size_t size = std::min(pending_.size(), kSniffedBytes);
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < size; ++i) zeros[i % 2] += pending_[i] == '\0' ? 1 : 0;
  const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
  if (more >= 2 && more * 16 >= size && fewer * 8 <= more) {
    use_wide(zeros[0] > zeros[1] ? "UTF-16BE" : "UTF-16LE", 2);
  }
}

void TextDecoder::use_wide(const char* encoding, size_t unit_bytes) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    fail_run("this system's C library cannot read {}; convert the file to UTF-8", encoding);
  }
  converter_.reset(converter, iconv_close);
  unit_bytes_ = unit_bytes;
}

size_t TextDecoder::decode_wide(std::string_view bytes, bool last, std::string& text) {
  std::string buffer(std::min<size_t>(2 * bytes.size(), 1 << 17), '\0');
  char* in = const_cast<char*>(bytes.data());
  size_t left = bytes.size();
  while (left > 0) {
    char* out = buffer.data();
    size_t room = buffer.size();
    const bool stopped =
        iconv(converter_.get(), &in, &left, &out, &room) == static_cast<size_t>(-1);
    const int reason = errno;
    text.append(buffer.data(), out);
    if (!stopped || reason == E2BIG) continue;
    if (reason == EINVAL && !last) break;  // the rest of the character is still to come
    append_utf8(kReplacementCharacter, text);
    ++replaced_;
    in += std::min(left, unit_bytes_);
    left -= std::min(left, unit_bytes_);
  }
  return bytes.size() - left;
}

void TextDecoder::unify_line_ends(std::string& text, size_t from) {
  if (!after_return_) from = std::min(text.find('\r', from), text.size());
  size_t kept = from;
  for (size_t at = from; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte != '\n' || !after_return_) text[kept++] = byte == '\r' ? '\n' : byte;
    after_return_ = byte == '\r';
  }
  text.resize(kept);
}

std::string decode_text(std::string_view bytes) {
  std::string text;
  TextDecoder().decode(bytes, true, text);
  return text;
}

}  // namespace stoker
