#pragma once

#include <string_view>

#include "config/settings.h"

namespace stoker {

// A config before the user's settings. It sets either heads or head_size, and leaves the rest of
// what Settings::resolve derives at zero.
struct Preset {
  // Works out keys that the user has not set, from those that they have.
  using Dial = void (*)(const Settings&, const ConfigDefaults&, Config&);

  Config config;
  int64_t heads_per_kv_head = 1;
  Dial derive_shape = nullptr;   // before the heads are derived; not when weights give the shape
  Dial derive_recipe = nullptr;  // once the shape is known; not when an earlier recipe is kept
};

// These are written as changes to `autoresearch`.
Preset frontier_preset(Preset autoresearch);
Preset nanochat_preset(Preset autoresearch);

std::vector<std::string_view> preset_names();

// Takes any case, and "gpt2_xl" for "gpt2-xl". Throws InputError with the known names.
Preset preset_named(std::string_view name);

// The preset whose recipe suits a model that came from elsewhere.
std::string_view preset_for(const ModelConfig& model);

}  // namespace stoker
