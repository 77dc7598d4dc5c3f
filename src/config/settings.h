#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.h"

namespace stoker {

inline constexpr int64_t kMostConfigBytes = 64 * 1024;

// What is known of a run apart from its settings. It outranks the preset, and yields to them.
struct ConfigDefaults {
  std::optional<ModelConfig> model;  // of the weights that the run starts from
  std::optional<int64_t> vocab;      // of the data's tokenizer
  std::optional<Config> recipe;  // an earlier run's settings, in place of a preset; needs `model`

  // For a preset that sizes itself. Without them it takes an H100, and data that never runs out.
  double bf16_tflops = 0;
  int64_t memory_bytes = 0;
  int64_t data_tokens = 0;
};

// What the user wrote: a preset's name, and keys with their values as text. Each add_ call is one
// layer over the earlier ones, and checks its keys and values at once.
class Settings {
 public:
  using Entry = std::pair<std::string, std::string>;

  // [PRESET | FILE.toml] [section.key=value ...]
  static Settings from_arguments(const std::vector<std::string>& arguments);

  void add_arguments(const std::vector<std::string>& arguments);
  void add_file(const std::string& path);
  void add_toml(std::string_view text, const std::string& name);
  // The key "preset" is allowed too. A layer with a budget, or a warm-up, replaces the earlier one.
  void add(const std::vector<Entry>& entries);

  bool has(std::string_view key) const { return values_.contains(key); }

  // What was set and nothing else, in the spelling that any TOML parser reads.
  std::string toml() const;

  // Works out every default, and throws InputError unless the result can run.
  Config resolve(const ConfigDefaults& defaults = {}) const;

 private:
  std::string preset_;
  std::map<std::string, std::string, std::less<>> values_;
};

// Reads what to_toml wrote, or any other config file's text. `name` stands for it in errors.
Config config_from_toml(std::string_view text, const std::string& name);

}  // namespace stoker
