// karpathy/nanochat's recipe. It was tuned at depth 12, and its scaling rules give the others.
#include <algorithm>
#include <cmath>

#include "config/presets.h"
#include "core/arithmetic.h"

namespace stoker {
namespace {

constexpr int64_t kWidthPerLayer = 64;
constexpr int64_t kTunedLayers = 12;
constexpr int64_t kTunedBatch = 524'288;
constexpr int64_t kTokensPerWeight = 12;

void shape_by_depth(const Settings& settings, const ConfigDefaults& /*defaults*/, Config& config) {
  ModelConfig& model = config.model;
  if (!settings.has("model.width")) {
    const bool by_heads = settings.has("model.heads") && !settings.has("model.head_size");
    model.width =
        round_up(kWidthPerLayer * model.layers, by_heads ? 2 * model.heads : model.head_size);
  }
  if (!settings.has("model.window")) model.window = round_up(ceil_div(model.context, 4), 128);
}

// The weights that count are the layers' matrices and the head, padded to a multiple of 64 rows.
double tokens_to_train_on(const ModelConfig& model) {
  const int64_t attention = 2 * (model.heads + model.kv_heads) * model.head_size;
  const int64_t matrices = model.layers * model.width * (attention + 2 * model.hidden);
  const int64_t gates = ceil_div(model.layers, 2) * model.kv_heads * model.gate_channels;
  const int64_t head = round_up(model.vocab, 64) * model.width;
  return static_cast<double>(kTokensPerWeight * (matrices + gates + head));
}

ModelConfig at_tuned_depth(ModelConfig model) {
  model.layers = kTunedLayers;
  model.width = round_up(kWidthPerLayer * kTunedLayers, model.head_size);
  model.heads = model.kv_heads = model.width / model.head_size;
  model.hidden = 4 * model.width;
  return model;
}

void recipe_by_depth(const Settings& settings, const ConfigDefaults& /*defaults*/, Config& config) {
  validate(config.model);
  const double tokens = tokens_to_train_on(config.model);
  const double longer = tokens / tokens_to_train_on(at_tuned_depth(config.model));

  TrainConfig& train = config.train;
  if (!settings.has("train.batch_tokens")) {
    const double batch = std::exp2(std::round(std::log2(kTunedBatch * std::pow(longer, 0.383))));
    const int64_t length = train.sequence_length > 0 ? train.sequence_length : config.model.context;
    train.batch_tokens = round_up(static_cast<int64_t>(batch), length);
  }
  const auto batch = static_cast<double>(train.batch_tokens);
  // Setting any budget counts as setting all three.
  if (!settings.has("train.steps"))
    train.steps = static_cast<int64_t>(std::max(tokens / batch, 1.0));

  OptimConfig& optim = config.optim;
  const auto scale = [&](const char* key, double& value, double factor) {
    if (!settings.has(key)) value *= factor;
  };
  const double by_batch = std::sqrt(batch / kTunedBatch);
  scale("optim.lr", optim.lr, by_batch);
  scale("optim.embed_lr", optim.embed_lr, by_batch);
  scale("optim.head_lr", optim.head_lr, by_batch);
  scale("optim.residual_scale_lr", optim.residual_scale_lr, by_batch);
  scale("optim.embed_scale_lr", optim.embed_scale_lr, by_batch);
  scale("optim.weight_decay", optim.weight_decay, by_batch / longer);
}

}  // namespace

Preset nanochat_preset(Preset autoresearch) {
  Config& config = autoresearch.config;
  ModelConfig& model = config.model;
  model.family = Family::nanochat;
  model.layers = 20;
  model.vocab = 32'768;
  model.rotary_base = 100'000;
  model.gate_channels = 12;
  model.embed_std = 0.8;
  model.residual_scale_init = 1.15;
  model.embed_scale_init = 0.2;

  OptimConfig& optim = config.optim;
  optim.lr = 0.02;
  optim.embed_lr = 0.3;
  optim.head_lr = 0.008;
  optim.weight_decay = 0.28;
  optim.decay_schedule = DecaySchedule::cosine;
  optim.warmup_steps = 40;
  optim.warmdown = 0.65;
  optim.round_warmdown = true;
  optim.final_lr_share = 0.05;
  optim.muon_momentum = 0.97;
  optim.muon_momentum_steps = 400;
  optim.muon_momentum_end = 0.9;
  optim.muon_beta2 = 0.9;
  optim.muon_norm_margin = 1.01;
  optim.muon_balance_rows = optim.muon_fixed_norm = true;

  config.train.seconds = 0;
  config.eval = {.every_steps = 250, .tokens = 80 * kTunedBatch};
  return {.config = config, .derive_shape = shape_by_depth, .derive_recipe = recipe_by_depth};
}

}  // namespace stoker
