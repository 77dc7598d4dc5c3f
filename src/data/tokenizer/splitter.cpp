#include "data/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace stoker {
namespace {

std::string pcre2_reason(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Rewrites what the two dialects read differently, or refuses it.
std::string to_pcre2(std::string_view pattern, const std::string& name) {
  const std::string white_space = R"(\t-\r\x{85}\p{Z})";  // PCRE2's \s takes U+180E too
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view two = pattern.substr(i, 2);
    const bool after_count = i > 0 && pattern[i - 1] >= '0' && pattern[i - 1] <= '9';
    if (two == R"(\h)" || two == R"(\H)" || (in_class && (two == "&&" || two[0] == '[')) ||
        (!in_class && (two == "{," || (two == "}+" && after_count)))) {
      fail_input("{} uses {} in a split pattern, which is not supported; give another tokenizer",
                 name, two);
    }
    if (two == R"(\s)") {
      result += in_class ? white_space : "[" + white_space + "]";
    } else if (two == R"(\S)" && !in_class) {
      result += "[^" + white_space + "]";
    } else {
      result += two[0] == '\\' ? two : two.substr(0, 1);
    }
    if (two[0] == '\\') ++i;
    if (two[0] == '[' || two[0] == ']') in_class = two[0] == '[';
  }
  return result;
}

pcre2_match_data* thread_match_data() {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return data.get();
}

}  // namespace

struct Splitter::Pattern {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code;
  decltype(&pcre2_match) match;
};

Splitter::Splitter(const std::vector<std::string>& patterns, std::string name)
    : name_(std::move(name)) {
  for (const std::string& source : patterns) {
    const std::string pattern = to_pcre2(source, name_);
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
                      &offset, nullptr);
    if (code == nullptr) fail_input("{} has a bad split pattern: {}", name_, pcre2_reason(error));
    size_t machine_code_bytes = 0;
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &machine_code_bytes);
    patterns_.push_back(std::make_shared<const Pattern>(
        Pattern{{code, pcre2_code_free}, machine_code_bytes > 0 ? pcre2_jit_match : pcre2_match}));
  }
}

bool Splitter::accepts(const std::string& pattern) {
  try {
    const Splitter trial({pattern}, "");
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void Splitter::split(std::string_view text, std::vector<std::string_view>& words) const {
  if (text.empty()) return;
  patterns_.empty() ? words.push_back(text) : split_from(0, text, words);
}

void Splitter::split_from(size_t stage, std::string_view text,
                          std::vector<std::string_view>& words) const {
  const Pattern& pattern = *patterns_[stage];
  const bool last_stage = stage + 1 == patterns_.size();
  pcre2_match_data* data = thread_match_data();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data);
  size_t done = 0;
  const auto cut_at = [&](size_t end) {
    if (end <= done) return;
    const std::string_view piece(text.data() + done, end - done);
    last_stage ? words.push_back(piece) : split_from(stage + 1, piece, words);
    done = end;
  };
  for (size_t from = 0; from < text.size();) {
    const int status = pattern.match(pattern.code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                     text.size(), from, PCRE2_NO_UTF_CHECK, data, nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail_input("{}: a split pattern failed: {}", name_, pcre2_reason(status));
    const size_t begin = bounds[0];
    const size_t end = bounds[1];
    cut_at(begin);
    cut_at(end);
    from = end > begin && end > from ? end : std::max(from, end) + 1;
    while (from < text.size() && is_utf8_continuation(text[from])) ++from;
  }
  cut_at(text.size());
}

}  // namespace stoker
