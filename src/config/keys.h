#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "config/config.h"

namespace stoker {

// One setting, bound to its field in a Config.
struct Key {
  template <typename T>
  struct Number {
    T* value;
    T least;
    T most;
  };
  struct Choice {
    uint8_t* value;  // an enum, whose values are named in order
    std::vector<std::string_view> names;
  };
  struct Word {
    std::string* value;
    bool upper_case = false;
  };

  static constexpr unsigned kFreeOnResume = 1;  // it leaves what the run learns as it is
  static constexpr unsigned kBudget = 2;
  static constexpr unsigned kSize = 4;      // k and M are powers of 1024
  static constexpr unsigned kDerived = 8;   // "auto" works it out from the others
  static constexpr unsigned kSeconds = 16;  // these two take units, and not k or M
  static constexpr unsigned kGibibytes = 32;
  static constexpr unsigned kLater = 64;  // the first release does not know it

  std::string_view name;
  std::variant<Number<int64_t>, Number<double>, bool*, Choice, Word> field;
  std::string_view help;
  unsigned traits = 0;

  bool has(unsigned trait) const { return (traits & trait) != 0; }
  std::string_view section() const { return name.substr(0, name.find('.')); }
  std::string_view leaf() const { return name.substr(name.find('.') + 1); }

  // Throws InputError, which says what the key accepts.
  void set(std::string_view text) const;
  std::string toml() const;
};

// The one table of keys, in the order that config.toml lists them.
std::vector<Key> keys_of(Config& config);

// The model.* keys that a stored model lists. A later key is left out while it has its default, so
// an earlier release reads every model that it can compute, and refuses the others.
std::vector<Key> stored_model_keys(Config& config);

// Says how a number with commas was read, as 256,512 may have been meant as a list.
void note_commas(std::string_view name, std::string_view typed, std::string_view value);

// Throws InputError with the nearest real key.
const Key& find_key(const std::vector<Key>& keys, std::string_view name);

}  // namespace stoker
