#include "model/model_config.h"

#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

// Far past any real model, and low enough that no product of sizes overflows 64 bits.
constexpr int64_t kMostLayers = 1024;
constexpr int64_t kLargestSize = int64_t{1} << 22;

void expect_within(const char* key, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return;
  fail_input("model.{} is {}; set it between {} and {}", key, value, lowest, highest);
}

void validate_sizes(const ModelConfig& config) {
  expect_within("layers", config.layers, 1, kMostLayers);
  expect_within("width", config.width, 1, kLargestSize / 32);
  expect_within("heads", config.heads, 1, 1024);
  expect_within("kv_heads", config.kv_heads, 1, config.heads);
  expect_within("head_size", config.head_size, 1, 1024);
  expect_within("hidden", config.hidden, 1, kLargestSize);
  expect_within("vocab", config.vocab, 2, kLargestSize);
  expect_within("context", config.context, 1, kLargestSize);
  expect_within("window", config.window, 0, kLargestSize);
  expect_within("document_separator", config.document_separator, -1, config.vocab - 1);
  if (config.value_embeddings || config.family == Family::frontier) {
    expect_within("gate_channels", config.gate_channels, 1, config.width);
  }
}

void validate_frontier_parts(const ModelConfig& config) {
  for (const auto& [key, digits] :
       {std::pair{"input_ngrams", &config.input_ngrams}, {"value_ngrams", &config.value_ngrams}}) {
    if (!digits->empty() && digits->find_first_not_of("0123456789") == std::string::npos) continue;
    fail_input("model.{} is '{}'; give a digit for each n-gram's length, as in 23, or 0 for none",
               key, *digits);
  }
  const std::pair<const char*, bool> parts[] = {{"input_ngrams", config.input_ngrams != "0"},
                                                {"value_ngrams", config.value_ngrams != "0"},
                                                {"ngram_rows", config.ngram_rows > 0},
                                                {"match", config.match > 0},
                                                {"near_match", config.near_match > 0},
                                                {"match_pointer", config.match_pointer},
                                                {"key_shift", config.key_shift},
                                                {"head_norm", config.head_norm},
                                                {"head_gate", config.head_gate},
                                                {"mlp_output_norm", config.mlp_output_norm}};
  for (const auto& [key, is_on] : parts) {
    if (!is_on || config.family == Family::frontier) continue;
    fail_input(
        "model.{} is a part of the frontier model alone; turn it off, or set model.family=frontier",
        key);
  }
}

}  // namespace

bool ModelConfig::is_windowed(int64_t layer) const {
  if (full_last_layer && layer == layers - 1) return false;
  return window_pattern[layer % window_pattern.size()] == 'S';
}

int64_t ModelConfig::window_of(int64_t layer) const {
  return is_windowed(layer) ? window : context;
}

bool ModelConfig::has_value_embedding(int64_t layer) const {
  return value_embeddings && layer % 2 == (layers - 1) % 2;
}

bool ModelConfig::has_gated_mlp() const {
  return mlp == ActivationKind::swiglu || mlp == ActivationKind::geglu;
}

int64_t ModelConfig::padded_vocab() const { return round_up(vocab, 128); }

void validate(const ModelConfig& config) {
  validate_sizes(config);
  validate_frontier_parts(config);
  if (config.heads % config.kv_heads != 0) {
    fail_input("model.kv_heads is {}, which does not divide model.heads ({}); choose a divisor",
               config.kv_heads, config.heads);
  }
  if (config.window_pattern.empty() ||
      config.window_pattern.find_first_not_of("SL") != std::string::npos) {
    fail_input(
        "model.window_pattern is '{}'; use the letters S (windowed) and L (full), as in SSSL",
        config.window_pattern);
  }
  if ((config.positions != Positions::learned || config.qk_norm) && config.head_size % 2 != 0) {
    fail_input(
        "model.head_size is {}, but rotary positions and QK-norm pair channels; make it even",
        config.head_size);
  }
  if (config.qk_gain && !config.qk_norm) {
    fail_input("model.qk_gain gives gains to a norm that is off; set model.qk_norm=true too");
  }
  if (!(config.attention_scale >= 0) || !(config.window_rotary_base >= 0)) {
    fail_input("model.attention_scale and model.window_rotary_base must be above 0, or 0 for none");
  }
  if (config.mlp == ActivationKind::none) fail_input("model.mlp needs an activation; choose one");
  if (!(config.norm_epsilon > 0)) fail_input("model.norm_epsilon must be above 0");
  if (!(config.logit_cap >= 0)) fail_input("model.logit_cap must be above 0, or 0 for none");
  if (!(config.rotary_base > 0) || !(config.rotary_factor > 0)) {
    fail_input("model.rotary_base and model.rotary_factor must be above 0");
  }
}

}  // namespace stoker
