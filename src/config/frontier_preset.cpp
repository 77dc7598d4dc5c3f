// The recipe that learns most in a given time on one GPU. docs/frontier.md has the measurements.
#include <algorithm>
#include <bit>

#include "config/presets.h"
#include "core/arithmetic.h"

namespace stoker {
namespace {

constexpr double kH100Tflops = 989.4;
constexpr int64_t kH100Bytes = 80 * kGiB;

struct Size {
  double seconds;  // on an H100: the least budget that it is for
  int64_t layers, width, batch_tokens;

  int64_t weights() const { return 12 * layers * width * width; }
  // On an H100. Attention, the head and the tables cost about as much as 20 M more weights.
  double tokens_per_second() const { return 1.15e14 / (static_cast<double>(weights()) + 2e7); }
};

constexpr Size kSizes[] = {
    {0, 2, 128, 2048},         {0.2, 4, 256, 8192},        {1.5, 4, 512, 16'384},
    {6, 6, 512, 32'768},       {20, 8, 512, 65'536},       {90, 10, 640, 131'072},
    {200, 10, 768, 131'072},   {600, 12, 896, 262'144},    {1500, 16, 1024, 262'144},
    {6000, 20, 1280, 262'144}, {16'000, 24, 1536, 262'144}};

// The tokens that a model of this size gets through before the first of the budgets runs out.
double tokens_read(const Size& size, const Settings& settings, const ConfigDefaults& known,
                   const TrainConfig& train) {
  const double speed = known.bf16_tflops > 0 ? known.bf16_tflops / kH100Tflops : 1;
  const int64_t batch = settings.has("train.batch_tokens") ? train.batch_tokens : size.batch_tokens;
  double least = 0;
  for (const double tokens : {train.seconds * speed * size.tokens_per_second(),
                              static_cast<double>(train.steps) * static_cast<double>(batch),
                              static_cast<double>(train.tokens)}) {
    if (tokens > 0 && (least == 0 || tokens < least)) least = tokens;
  }
  return least;
}

int64_t memory_bytes(const ConfigDefaults& known, const TrainConfig& train) {
  const int64_t all = known.memory_bytes > 0 ? known.memory_bytes : kH100Bytes;
  if (train.memory_gib == 0) return all;
  return std::min(all, static_cast<int64_t>(train.memory_gib * kGiB));
}

// The largest that the budget can train, whose state takes at most a third of the memory, and that
// has no more than two weights for each token of the data.
Size size_for(const Settings& settings, const ConfigDefaults& known, const Config& config) {
  constexpr int64_t kBytesPerWeight = 18;
  Size chosen = kSizes[0];
  for (const Size& size : kSizes) {
    const int64_t embeddings = (size.layers / 2 + 4) * config.model.vocab * size.width;
    if (tokens_read(size, settings, known, config.train) >=
            size.seconds * size.tokens_per_second() &&
        kBytesPerWeight * (size.weights() + embeddings) <= memory_bytes(known, config.train) / 3 &&
        (known.data_tokens == 0 || size.weights() <= 2 * known.data_tokens)) {
      chosen = size;
    }
  }
  if (settings.has("train.batch_tokens")) chosen.batch_tokens = config.train.batch_tokens;
  return chosen;
}

// The tables and their gradients get a third of the memory too. They learn by heart what they see
// twice, so a run that goes round its data has none.
int64_t ngram_rows(const Config& config, const ConfigDefaults& known, int64_t batch_tokens,
                   double tokens) {
  constexpr double kMostEpochs = 1.5, kTokensPerRow = 110, kMostRows = 1 << 20;
  constexpr int64_t kBytesPerWeight = 10, kBytesPerGradient = 4;
  const ModelConfig& model = config.model;
  int64_t tables = std::ssize(model.input_ngrams) - std::ranges::count(model.input_ngrams, '0');
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    tables += model.value_ngrams[layer % model.value_ngrams.size()] != '0' ? 1 : 0;
  }
  const bool repeats =
      known.data_tokens > 0 && tokens > kMostEpochs * static_cast<double>(known.data_tokens);
  if (tables == 0 || repeats) return 0;

  const int64_t column_bytes = memory_bytes(known, config.train) / 3 / (tables * model.width);
  const int64_t room = (column_bytes - kBytesPerGradient * batch_tokens) / kBytesPerWeight;
  const int64_t rows =
      std::min(room, static_cast<int64_t>(std::min(tokens / kTokensPerRow, kMostRows)));
  return rows > 0 ? static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows))) : 0;
}

void shape_by_budget(const Settings& settings, const ConfigDefaults& known, Config& config) {
  Size size = size_for(settings, known, config);
  ModelConfig& model = config.model;
  if (!settings.has("model.layers")) model.layers = size.layers;
  if (!settings.has("model.width")) model.width = size.width;
  // Each table's gradient is as large as the batch, so a deep model has them in fewer layers.
  if (!settings.has("model.value_ngrams") && model.layers > 10) model.value_ngrams = "20003000";
  size.layers = model.layers;
  size.width = model.width;
  if (!settings.has("model.ngram_rows")) {
    model.ngram_rows = ngram_rows(config, known, size.batch_tokens,
                                  tokens_read(size, settings, known, config.train));
  }
}

void recipe_by_budget(const Settings& settings, const ConfigDefaults& known, Config& config) {
  config.train.batch_tokens = size_for(settings, known, config).batch_tokens;
}

}  // namespace

Preset frontier_preset(Preset autoresearch) {
  Config& config = autoresearch.config;
  ModelConfig& model = config.model;
  model.family = Family::frontier;
  model.window = 128;
  model.rotary_base = 1e6;
  model.value_ngrams = "2030";
  model.match = 32;
  model.near_match = 2;
  model.match_pointer = true;
  model.key_shift = true;
  model.head_norm = model.head_gate = true;
  model.activation_shift = 0.5;

  OptimConfig& optim = config.optim;
  optim.head_lr = 0.005;
  optim.weight_decay = 0.1;
  optim.warmdown = 0.65;
  optim.muon_warmdown = 0.95;
  optim.final_lr_share = 0.05;
  optim.muon_beta2 = 0.9;
  optim.muon_balance_rows = optim.muon_fixed_norm = true;
  optim.table_lr = 0.2;

  config.train.warmup = 0.05;
  config.checkpoint.every_seconds = 600;  // copying the tables to the host is on the clock
  return {.config = config, .derive_shape = shape_by_budget, .derive_recipe = recipe_by_budget};
}

}  // namespace stoker
