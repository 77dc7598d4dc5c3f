#include <algorithm>
#include <cctype>
#include <cmath>

#include "config/keys.h"
#include "core/error.h"
#include "core/log.h"
#include "core/spelling.h"
#include "core/text.h"

namespace stoker {
namespace {

constexpr size_t kLongestWord = 1024;
constexpr size_t kLongestEcho = 60;

// What the user wrote, fit for one line of a message.
std::string echo(std::string_view text) {
  std::string shown = repair_utf8(text.substr(0, kLongestEcho));
  std::replace_if(
      shown.begin(), shown.end(), [](unsigned char letter) { return letter < ' '; }, '?');
  return text.size() > kLongestEcho ? shown + "..." : shown;
}

// The value, and examples of what the key takes.
std::pair<std::optional<double>, const char*> parse_for(const Key& key, std::string_view text) {
  if (key.has(Key::kSeconds)) return {parse_seconds(text), "300, 90s, 5m or 1.5h"};
  if (key.has(Key::kGibibytes)) return {parse_gib(text), "8, 8GiB or 500MiB"};
  return {parse_number(text, key.has(Key::kSize) ? 1024 : 1000), "524288, 2**19, 512k or 6e-4"};
}

template <typename T>
void assign(const Key& key, const Key::Number<T>& field, std::string_view text) {
  const auto [number, examples] = parse_for(key, text);
  const bool has_comma = text.find(',') != std::string_view::npos;
  if (has_comma && (!number || std::is_floating_point_v<T>)) {
    fail_input("{}: the comma in '{}' is ambiguous; write 0.5 or 524_288", key.name, echo(text));
  }
  if (!number)
    fail_input("{}: '{}' is not a number; write it as {}", key.name, echo(text), examples);
  double value = *number;
  if constexpr (std::is_integral_v<T>) {
    value = std::round(value);  // 1.1B is not exactly whole in binary
    if (std::abs(value - *number) > 1e-14 * std::abs(value)) {
      fail_input("{}: '{}' is {}, and a whole number is needed", key.name, echo(text), *number);
    }
  }
  if (value < static_cast<double>(field.least)) {
    fail_input("{}: {} is too small; the least is {}", key.name, echo(text), field.least);
  }
  if (value > static_cast<double>(field.most)) {
    fail_input("{}: {} is too large; the most is {}", key.name, echo(text), field.most);
  }
  *field.value = static_cast<T>(value);
}

void assign(const Key& key, bool* field, std::string_view text) {
  const auto value = parse_switch(text);
  if (!value) fail_input("{}: '{}' is neither true nor false", key.name, echo(text));
  *field = *value;
}

void assign(const Key& key, const Key::Choice& field, std::string_view text) {
  std::string word = lower_case(text);
  std::replace(word.begin(), word.end(), '-', '_');
  const auto found = std::find(field.names.begin(), field.names.end(), word);
  if (word.empty() || found == field.names.end()) {
    fail_input("{}: '{}' is not one of {}", key.name, echo(text), listed(field.names));
  }
  *field.value = static_cast<uint8_t>(found - field.names.begin());
}

void assign(const Key& key, const Key::Word& field, std::string_view text) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == ':';
  };
  if (text.empty() || text.size() > kLongestWord || !std::all_of(text.begin(), text.end(), plain)) {
    fail_input("{}: '{}' is not valid. It takes: {}", key.name, echo(text), key.help);
  }
  *field.value = lower_case(text);
  if (!field.upper_case) return;
  for (char& letter : *field.value) letter = static_cast<char>(std::toupper(letter));
}

std::string written(const Key::Number<int64_t>& field) { return fmt::format("{}", *field.value); }
std::string written(const bool* field) { return *field ? "true" : "false"; }
std::string written(const Key::Word& field) { return fmt::format("\"{}\"", *field.value); }

std::string written(const Key::Choice& field) {
  return fmt::format("\"{}\"", field.names.at(*field.value));
}

std::string written(const Key::Number<double>& field) {
  const std::string text = fmt::format("{}", *field.value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

// A wrong section is a smaller slip than a wrong name, and a longer or shorter form of the right
// name ("n_layers", "micro_batch_size") is smaller than its letters suggest.
size_t distance_to(const Key& key, std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  size_t distance = 2 * edit_distance(leaf, key.leaf());
  const bool contained = leaf.find(key.leaf()) != std::string_view::npos ||
                         key.leaf().find(leaf) != std::string_view::npos;
  if (contained && std::min(leaf.size(), key.leaf().size()) > 3) {
    distance = std::min<size_t>(distance, 4);
  }
  return distance + (name.starts_with(key.section()) ? 0 : 1);
}

}  // namespace

void Key::set(std::string_view text) const {
  std::visit([&](const auto& target) { assign(*this, target, trimmed(text)); }, field);
}

std::string Key::toml() const {
  return std::visit([](const auto& source) { return written(source); }, field);
}

void note_commas(std::string_view name, std::string_view typed, std::string_view value) {
  if (typed.find(',') == std::string_view::npos) return;
  note("{}: {} is read as the one number {}, not as a list; `stoker sweep` tries several values",
       name, typed, value);
}

const Key& find_key(const std::vector<Key>& keys, std::string_view name) {
  for (const Key& key : keys) {
    if (key.name == name) return key;
  }
  const std::string shown = echo(name);
  const auto nearest = std::min_element(keys.begin(), keys.end(), [&](const Key& a, const Key& b) {
    return distance_to(a, shown) < distance_to(b, shown);
  });
  fail_input("unknown key '{}'; the nearest is {}. `stoker plan --config` lists them all", shown,
             nearest->name);
}

}  // namespace stoker
