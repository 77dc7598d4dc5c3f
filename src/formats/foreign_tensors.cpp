#include "formats/foreign_tensors.h"

#include <algorithm>
#include <cmath>

#include "config/presets.h"
#include "model/weights.h"

namespace stoker {
namespace {

// Gives a letter for each layer, which is S only where that changes what the layer computes.
void spell_out_windows(ModelConfig& config) {
  if (config.positions == Positions::learned || (config.window_rotary_base == config.rotary_base &&
                                                 config.rotary_scaling == RotaryScaling::none)) {
    config.window_rotary_base = 0;
  }
  config.window = std::min(config.window, config.context - 1);
  const bool matters = config.window < config.context - 1 || config.window_rotary_base > 0;
  std::string pattern;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    pattern += matters && config.is_windowed(layer) ? 'S' : 'L';
  }
  config.window_pattern = pattern;
  config.full_last_layer = false;
  if (pattern.find('S') != std::string::npos) return;
  config.window = 0;
  config.window_rotary_base = 0;
}

// Resets what only starts a run, and the options that the others leave unused.
ModelConfig essence(ModelConfig config) {
  const ModelConfig usual;
  config.init = usual.init;
  config.init_std = config.embed_std = config.head_std = 0;
  config.residual_scale_init = config.embed_scale_init = 0;
  config.qkv_bias |= config.bias;
  if (!config.value_embeddings) config.gate_channels = 0;
  if (config.attention_scale == 0) {
    config.attention_scale = 1 / std::sqrt(static_cast<double>(config.head_size));
  }
  spell_out_windows(config);
  if (config.positions == Positions::learned) {
    config.rotary_base = 0;
    config.rotary_scaling = RotaryScaling::none;
  }
  if (config.rotary_scaling == RotaryScaling::none) config.rotary_factor = 0;
  if (config.rotary_scaling != RotaryScaling::llama3) {
    config.rotary_low_frequency_factor = config.rotary_high_frequency_factor = 0;
    config.rotary_original_context = 0;
  }
  return config;
}

}  // namespace

std::vector<int64_t> ForeignTensor::shape() const {
  std::vector<int64_t> whole = parts.front().shape;
  for (size_t i = 1; i < parts.size(); ++i) whole.front() += parts[i].rows();
  if (transposed) std::swap(whole.front(), whole.back());
  return whole;
}

std::vector<float> ForeignTensor::gather(const StoredModel& model) const {
  std::vector<float> stacked;
  for (const Parameter& part : parts) {
    const std::vector<float> values = model.read(part);
    stacked.insert(stacked.end(), values.begin(), values.end());
  }
  if (!transposed) return stacked;
  const int64_t cols = parts.front().cols();
  const int64_t rows = std::ssize(stacked) / cols;
  std::vector<float> turned(stacked.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) turned[col * rows + row] = stacked[row * cols + col];
  }
  return turned;
}

void ForeignTensor::scatter(const std::function<std::vector<float>()>& read,
                            StoredModel& model) const {
  const int64_t row_stride = transposed ? 1 : parts.front().cols();
  const int64_t col_stride = transposed ? shape().back() : 1;
  int64_t first_row = 0;
  for (const Parameter& part : parts) {
    const auto read_part = [read, row_stride, col_stride, first_row, rows = part.rows(),
                            cols = part.cols()] {
      const std::vector<float> whole = read();
      std::vector<float> values(rows * cols);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t col = 0; col < cols; ++col) {
          values[row * cols + col] = whole[(first_row + row) * row_stride + col * col_stride];
        }
      }
      return values;
    };
    model.tensors[part.name] = {part.shape, read_part};
    first_row += part.rows();
  }
}

std::map<std::string, Parameter> parameters_of(const ModelConfig& config) {
  const Weights weights = declare_weights(config, DType::f32);
  std::map<std::string, Parameter> named;
  for (const Parameter& parameter : weights.parameters.list()) named[parameter.name] = parameter;
  return named;
}

bool same_function(const ModelConfig& a, const ModelConfig& b) { return essence(a) == essence(b); }

ModelConfig gpt2_config(int64_t layers, int64_t width, int64_t heads, int64_t vocab,
                        int64_t context) {
  ModelConfig config = preset_named("gpt2").config.model;
  config.layers = layers;
  config.width = width;
  config.heads = config.kv_heads = heads;
  config.head_size = heads > 0 && width % heads == 0 ? width / heads : 0;
  config.hidden = 4 * width;
  config.vocab = vocab;
  config.context = context;
  return config;
}

}  // namespace stoker
