#include "config/settings.h"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "config/keys.h"
#include "config/presets.h"
#include "config/toml_entries.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/files.h"
#include "core/process.h"
#include "core/spelling.h"
#include "core/text.h"
#include "model/captured.h"

namespace stoker {
namespace {

// Keys that say one thing in different ways: setting one clears what the others were before.
const std::vector<std::vector<std::string>> kAlternatives = {
    {"train.steps", "train.tokens", "train.seconds"},
    {"train.warmup", "optim.warmup_steps"},
};

// The keys of a PyTorch model's own file. Only that file knows which there are.
constexpr std::string_view kModule = "module.";
constexpr const char* kModuleFile = "module.file";

std::string key_name(std::string_view written) {
  std::string name = lower_case(trimmed(written));
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

bool names_a_file(const std::string& argument) {
  return (path_exists(argument) && !is_folder(argument)) ||
         lower_case(argument).ends_with(".toml") || argument.find('/') != std::string::npos;
}

std::string module_value(const std::string& name, const std::string& value) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789_";
  if (name == kModule || name.find_first_not_of(kLetters, kModule.size()) != std::string::npos) {
    fail_input("'{}' is not a key; a model file's settings look like module.name", name);
  }
  if (name != kModuleFile) return std::string(trimmed(value));
  if (value.empty()) fail_input("module.file needs a path");
  return std::filesystem::absolute(expand_home(value)).lexically_normal();
}

// `given` goes over the settings of the model that the run starts from.
void name_module(const std::map<std::string, std::string>& given, ModelConfig& model) {
  if (!given.contains("file")) {
    fail_input(
        "module.{} is a setting of a model file; name that too, as in `stoker train model.py`",
        given.begin()->first);
  }
  CapturedModel named{.settings = given};
  if (model.captured) {
    named.settings.insert(model.captured->settings.begin(), model.captured->settings.end());
  }
  model.captured = std::make_shared<CapturedModel>(std::move(named));
  model.definition = captured_definition;
}

void derive_heads(const Settings& settings, ModelConfig& model) {
  if (settings.has("model.heads") && !settings.has("model.head_size")) model.head_size = 0;
  if (settings.has("model.head_size") && !settings.has("model.heads")) model.heads = 0;
  if (model.head_size == 0) {
    if (model.width % model.heads != 0) {
      fail_input(
          "model.width ({}) does not split into model.heads ({}) equal heads; change one of them, "
          "or set model.head_size too",
          model.width, model.heads);
    }
    model.head_size = model.width / model.heads;
  } else if (model.heads == 0) {
    if (!settings.has("model.head_size")) model.head_size = std::min(model.head_size, model.width);
    if (model.width % model.head_size != 0) {
      fail_input(
          "model.width ({}) is not a multiple of model.head_size ({}); try a width of {}, or set "
          "model.heads",
          model.width, model.head_size, round_up(model.width, model.head_size));
    }
    model.heads = model.width / model.head_size;
  }
}

void derive_shape(const Settings& settings, int64_t heads_per_kv_head, ModelConfig& model) {
  derive_heads(settings, model);
  if (model.kv_heads == 0) {
    model.kv_heads = model.heads / (model.heads % heads_per_kv_head == 0 ? heads_per_kv_head : 1);
  }
  if (model.hidden == 0) {
    // A gated MLP has three matrices for two, so two thirds of the channels give it as many
    // weights.
    model.hidden = model.has_gated_mlp() ? round_up(8 * model.width / 3, 128) : 4 * model.width;
  }
  if (!settings.has("model.window") && model.window == 0) model.window = model.context / 2;
  if (!settings.has("model.gate_channels")) {
    model.gate_channels = std::min(model.gate_channels, model.width);
  }
}

void derive_batch(const Settings& settings, Config& config) {
  TrainConfig& train = config.train;
  if (train.sequence_length == 0) train.sequence_length = config.model.context;
  if (!settings.has("train.batch_tokens")) {
    const int64_t unit = train.sequence_length * std::lcm(std::max<int64_t>(train.micro_batch, 1),
                                                          int64_t{1} << train.batch_doublings);
    train.batch_tokens = round_up(train.batch_tokens, unit);
  }
}

}  // namespace

Settings Settings::from_arguments(const std::vector<std::string>& arguments) {
  Settings settings;
  settings.add_arguments(arguments);
  return settings;
}

void Settings::add_arguments(const std::vector<std::string>& arguments) {
  std::vector<Entry> overrides;
  const std::string* base = nullptr;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals != std::string::npos && !is_regular_file(expand_home(argument))) {
      overrides.emplace_back(argument.substr(0, equals), argument.substr(equals + 1));
      continue;
    }
    if (argument.ends_with(".py")) {
      overrides.emplace_back(kModuleFile, argument);
      continue;
    }
    if (base != nullptr) {
      fail_input(
          "'{}' follows '{}', and only one preset or file may be given; write settings as "
          "section.key=value, with no spaces",
          argument, *base);
    }
    base = &argument;
  }
  if (base != nullptr && names_a_file(*base)) {
    add_file(expand_home(*base));
  } else if (base != nullptr) {
    add({{"preset", *base}});
  }
  add(overrides);
}

void Settings::add_file(const std::string& path) {
  add_toml(read_text_file(path, kMostConfigBytes), path);
}

void Settings::add_toml(std::string_view text, const std::string& name) {
  try {
    std::vector<Entry> entries = toml_entries(text);
    for (auto& [key, value] : entries) {
      if (key_name(key) != kModuleFile) continue;
      value = std::filesystem::path(parent_folder(name)) / expand_home(value);
    }
    add(entries);
  } catch (const InputError& error) {
    fail_input("{}: {}", name, error.what());
  }
}

void Settings::add(const std::vector<Entry>& entries) {
  for (const std::vector<std::string>& group : kAlternatives) {
    const bool replaced = std::any_of(entries.begin(), entries.end(), [&](const Entry& entry) {
      return std::count(group.begin(), group.end(), key_name(entry.first)) > 0;
    });
    if (!replaced) continue;
    for (const std::string& name : group) values_[name] = "0";
  }

  Config scratch;
  const std::vector<Key> keys = keys_of(scratch);
  for (const auto& [written, value] : entries) {
    const std::string name = key_name(written);
    if (name == "preset") {
      preset_ = preset_named(value).config.preset;
      continue;
    }
    if (name.starts_with(kModule)) {
      values_[name] = module_value(name, value);
      continue;
    }
    const Key& key = find_key(keys, name);
    if (key.has(Key::kDerived) && lower_case(trimmed(value)) == "auto") {
      values_.erase(name);
    } else {
      key.set(value);
      note_commas(name, value, key.toml());
      values_[name] = value;
    }
  }
}

std::string Settings::toml() const {
  Config scratch;
  const std::vector<Key> keys = keys_of(scratch);
  std::string text = preset_.empty() ? "" : fmt::format("preset = \"{}\"\n", preset_);
  for (const auto& [name, value] : values_) {
    if (name.starts_with(kModule)) {
      text += fmt::format("{} = {}\n", name, toml_value(value));
      continue;
    }
    const Key& key = find_key(keys, name);
    key.set(value);
    text += fmt::format("{} = {}\n", name, key.toml());
  }
  return text;
}

Config Settings::resolve(const ConfigDefaults& defaults) const {
  const std::optional<Config>& recipe = defaults.recipe;
  if (recipe && !preset_.empty() && preset_ != recipe->preset) {
    fail_input(
        "the preset {} would replace the recipe that is to be kept, which is {}'s; leave it out",
        preset_, recipe->preset);
  }
  const std::string_view usual = defaults.model ? preset_for(*defaults.model) : "tiny";
  const Preset preset = preset_named(preset_.empty() ? usual : preset_);
  Config config = recipe.value_or(preset.config);
  // Sequences that filled the recipe's context fill a new one too.
  if (recipe && config.train.sequence_length == config.model.context) {
    config.train.sequence_length = 0;
  }
  const bool was_wsd = config.optim.schedule == ScheduleKind::wsd;
  config.model.vocab = defaults.vocab.value_or(config.model.vocab);
  config.model = defaults.model.value_or(config.model);

  const std::vector<Key> keys = keys_of(config);
  std::map<std::string, std::string> of_module;
  for (const auto& [name, value] : values_) {
    if (name.starts_with(kModule)) {
      of_module[name.substr(kModule.size())] = value;
    } else {
      find_key(keys, name).set(value);
    }
  }
  if (!of_module.empty()) name_module(of_module, config.model);

  if (!defaults.model && preset.derive_shape) preset.derive_shape(*this, defaults, config);
  if (!defaults.model) derive_shape(*this, preset.heads_per_kv_head, config.model);
  // A window that no layer used would be ignored in silence.
  if (has("model.window") && !has("model.window_pattern") && config.model.window_pattern == "L") {
    config.model.window_pattern = "S";
  }
  if (config.optim.schedule == ScheduleKind::wsd && !was_wsd && !has("optim.warmdown")) {
    config.optim.warmdown = 0.2;
  }
  if (!recipe && preset.derive_recipe) preset.derive_recipe(*this, defaults, config);
  derive_batch(*this, config);
  validate(config);
  return config;
}

Config config_from_toml(std::string_view text, const std::string& name) {
  Settings settings;
  settings.add_toml(text, name);
  try {
    return settings.resolve();
  } catch (const InputError& error) {
    fail_input("{}: {}", name, error.what());
  }
}

}  // namespace stoker
