#include "config/toml_entries.h"

#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "core/spelling.h"

namespace stoker {
namespace {

constexpr int64_t kMostNestingMarks = 2048;  // bounds the depth of the parser's recursion

// 2**19, 512k and BF16 are not TOML, so each bare value is given quotes, and its key then reads it
// as it reads an argument. Only TOML knows 0x10, 0o17 and 0b11.
std::string with_values_quoted(std::string_view text) {
  std::string quoted;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    const std::string_view code = line.substr(0, line.find('#'));
    const std::string_view key = code.substr(0, code.find('=') + 1);
    const std::string_view value = code.substr(key.size());
    const std::string_view word = trimmed(value);
    const bool bare = !key.empty() && !word.empty() &&
                      value.find_first_of("\"'[{=") == std::string_view::npos &&
                      !word.starts_with("0x") && !word.starts_with("0o") && !word.starts_with("0b");
    quoted += bare ? fmt::format("{} '{}'\n", key, word) : line;
  }
  return quoted;
}

toml::table parse(std::string_view text) {
  try {
    return toml::parse(with_values_quoted(text));
  } catch (const toml::parse_error& error) {
    fail_input("line {} is not valid TOML: {}", error.source().begin.line, error.description());
  }
}

std::string text_of(const toml::node& node, const std::string& name) {
  if (node.is_string()) return node.as_string()->get();
  if (node.is_integer()) return fmt::format("{}", node.as_integer()->get());
  if (node.is_floating_point()) return fmt::format("{}", node.as_floating_point()->get());
  if (node.is_boolean()) return node.as_boolean()->get() ? "true" : "false";
  fail_input("line {}: {} must be one number, word or switch", node.source().begin.line, name);
}

}  // namespace

std::string toml_value(const std::string& text) {
  if (text == "true" || text == "false") return text;
  try {
    const bool is_plain = text.find_first_not_of("0123456789.e+-") == std::string::npos;
    if (is_plain && toml::parse("value = " + text)["value"].is_number()) return text;
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): then it is a string
  }
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

std::vector<Settings::Entry> toml_entries(std::string_view text) {
  const auto nests = [](char letter) { return letter == '.' || letter == '[' || letter == '{'; };
  if (std::ssize(text) > kMostConfigBytes ||
      std::count_if(text.begin(), text.end(), nests) > kMostNestingMarks) {
    fail_input(
        "this is too large or too deeply nested to be a config, which has up to {} bytes, of which "
        "{} may be '.', '[' or '{{'; check the path",
        kMostConfigBytes, kMostNestingMarks);
  }
  std::vector<Settings::Entry> entries;
  const toml::table document = parse(text);
  for (const auto& [section, node] : document) {
    if (!node.is_table()) {
      const std::string name(section.str());
      entries.emplace_back(name, text_of(node, name));
      continue;
    }
    for (const auto& [leaf, value] : *node.as_table()) {
      const std::string name = fmt::format("{}.{}", section.str(), leaf.str());
      entries.emplace_back(name, text_of(value, name));
    }
  }
  return entries;
}

}  // namespace stoker
