#pragma once

#include <string>
#include <vector>

#include "core/random.h"
#include "model/model_config.h"
#include "model/parameters.h"

namespace stoker::testing {

inline const std::vector<std::string> kFamilies{"gpt2", "llama", "autoresearch"};

// Two layers, with a context of more than two attention tiles.
inline ModelConfig small_model(const std::string& family) {
  ModelConfig c{.layers = 2,
                .width = 64,
                .heads = 4,
                .kv_heads = 2,
                .head_size = 16,
                .hidden = 96,
                .vocab = 263,
                .context = 144,
                .window = 17};
  if (family == "gpt2") {
    c.kv_heads = c.heads;
    c.norm = NormKind::layer;
    c.mlp = ActivationKind::gelu;
    c.positions = Positions::learned;
    c.bias = c.tied_head = true;
  } else if (family == "autoresearch" || family == "nanochat") {
    if (family == "nanochat") c.family = Family::nanochat;
    c.window_pattern = "SL";
    c.norm = NormKind::rms_gainless;
    c.mlp = ActivationKind::relu_squared;
    c.positions = Positions::rotary_reversed;
    c.qk_norm = c.embed_norm = c.embed_mix = c.value_embeddings = true;
    c.logit_cap = 15;
  }
  return c;
}

// Unlike a run's starting weights, these leave no path through the model closed.
inline std::vector<float> lively_weights(const Parameter& parameter) {
  Random random(0, parameter.name);
  const bool is_one = parameter.init.kind == Init::Kind::constant && parameter.init.amount == 1;
  std::vector<float> values(parameter.size());
  for (float& value : values) value = (is_one ? 1.0F : 0.0F) + 0.12F * random.normal();
  return values;
}

inline std::vector<int32_t> random_tokens(int64_t count, const ModelConfig& config) {
  Random random(count);
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random.below(config.vocab));
  return tokens;
}

}  // namespace stoker::testing
