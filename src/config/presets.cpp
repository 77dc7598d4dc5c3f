#include "config/presets.h"

#include <algorithm>

#include "core/error.h"
#include "core/spelling.h"
#include "core/text.h"

namespace stoker {
namespace {

Preset autoresearch() {
  return {{
      .model = {.layers = 8,
                .width = 512,
                .head_size = 128,
                .vocab = 8192,
                .context = 2048,
                .window_pattern = "SSSL",
                .norm = NormKind::rms_gainless,
                .norm_epsilon = 0x1p-23,
                .mlp = ActivationKind::relu_squared,
                .logit_cap = 15,
                .positions = Positions::rotary_reversed,
                .qk_norm = true,
                .embed_norm = true,
                .embed_mix = true,
                .value_embeddings = true,
                .init = InitKind::uniform,
                .embed_std = 1,
                .head_std = 0.001},
      .optim = {.kind = OptimizerKind::muon,
                .lr = 0.04,
                .beta1 = 0.8,
                .epsilon = 1e-10,
                .weight_decay = 0.2,
                .clip = 0,
                .schedule = ScheduleKind::trapezoid},
      .train = {.seconds = 300, .batch_tokens = 524'288, .precision = Precision::fastest},
      .eval = {.tokens = 20'971'520},
  }};
}

Preset tiny() {
  Preset preset = autoresearch();
  Config& config = preset.config;
  config.model.layers = 4;
  config.model.width = 128;
  config.model.heads = 2;
  config.model.head_size = 0;
  config.model.context = 256;
  config.optim.lr = 0.02;
  config.optim.embed_lr = 0.1;
  config.train.seconds = 60;
  config.train.batch_tokens = 2048;
  config.train.precision = Precision::automatic;
  config.eval.tokens = 131'072;
  return preset;
}

Preset with_adamw_recipe(const ModelConfig& model, double rate) {
  return {{
      .model = model,
      .optim = {.lr = rate, .warmup_steps = 700},
      .train = {.tokens = 10'000'000'000, .batch_tokens = 524'288},
      .eval = {.every_steps = 250, .tokens = 10'485'760},
  }};
}

Preset gpt2(int64_t layers, int64_t width, double rate) {
  return with_adamw_recipe({.layers = layers,
                            .width = width,
                            .head_size = 64,
                            .vocab = 50257,
                            .context = 1024,
                            .norm = NormKind::layer,
                            .mlp = ActivationKind::gelu,
                            .bias = true,
                            .tied_head = true,
                            .positions = Positions::learned},
                           rate);
}

Preset llama() {
  Preset preset = with_adamw_recipe(
      {.layers = 12, .width = 1536, .head_size = 128, .vocab = 65536, .context = 2048}, 6e-4);
  preset.heads_per_kv_head = 2;
  return preset;
}

std::vector<std::pair<std::string_view, Preset>> presets() {
  // The larger sizes of GPT-2 take the rates of the GPT-3 models of their size.
  return {
      {"tiny", tiny()},
      {"autoresearch", autoresearch()},
      {"frontier", frontier_preset(autoresearch())},
      {"nanochat", nanochat_preset(autoresearch())},
      {"gpt2", gpt2(12, 768, 6e-4)},
      {"gpt2-medium", gpt2(24, 1024, 3e-4)},
      {"gpt2-large", gpt2(36, 1280, 2.5e-4)},
      {"gpt2-xl", gpt2(48, 1600, 2e-4)},
      {"llama", llama()},
  };
}

}  // namespace

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  for (const auto& [name, preset] : presets()) names.push_back(name);
  return names;
}

Preset preset_named(std::string_view name) {
  std::string wanted = lower_case(trimmed(name));
  std::replace(wanted.begin(), wanted.end(), '_', '-');
  for (auto [known, preset] : presets()) {
    preset.config.preset = known;
    if (known == wanted) return preset;
  }
  fail_input("'{}' is neither a preset nor a file; the presets are {}", name,
             listed(preset_names()));
}

std::string_view preset_for(const ModelConfig& model) {
  if (model.family == Family::frontier) return "frontier";
  if (model.family == Family::nanochat) return "nanochat";
  if (model.norm == NormKind::rms_gainless) return "autoresearch";
  return model.norm == NormKind::layer ? "gpt2" : "llama";
}

}  // namespace stoker
