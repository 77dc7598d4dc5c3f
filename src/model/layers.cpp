#include "model/layers.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace stoker {
namespace {

// Radians a position for one pair of channels.
double frequency(const ModelConfig& config, int64_t pair) {
  const double sign = config.positions == Positions::rotary_reversed ? -1 : 1;
  const double plain = std::pow(
      config.rotary_base, -2 * static_cast<double>(pair) / static_cast<double>(config.head_size));
  if (config.rotary_scaling == RotaryScaling::none) return sign * plain;

  // Llama 3 leaves pairs that turn often within the original context as they are.
  double unscaled_share = 0;
  if (config.rotary_scaling == RotaryScaling::llama3) {
    const double turns =
        static_cast<double>(config.rotary_original_context) * plain / (2 * std::numbers::pi);
    const double low = config.rotary_low_frequency_factor;
    unscaled_share =
        std::clamp((turns - low) / (config.rotary_high_frequency_factor - low), 0.0, 1.0);
  }
  return sign * std::lerp(plain / config.rotary_factor, plain, unscaled_share);
}

}  // namespace

Expr gelu(Expr x) {
  const double linear = std::sqrt(2 / std::numbers::pi);
  return x * (0.5 * tanh(x * (linear + 0.044715 * linear * square(x))) + 0.5);
}

Expr exact_gelu(Expr x) { return x * (0.5 * erf(x * (1 / std::numbers::sqrt2)) + 0.5); }

Expr rms_norm(Expr x, ir::Operand epsilon, int64_t group) {
  const ir::Label label(x, "norm");
  return x * rsqrt(mean(square(x), group) + epsilon);
}

// Both sums are of x itself, so a kernel takes them in one sweep.
Expr layer_norm(Expr x, ir::Operand epsilon) {
  const ir::Label label(x, "norm");
  const Expr centre = mean(x);
  const Expr variance = mean(square(x)) - square(centre);
  const Expr rounding_error = detach(relu(-variance));
  return (x - centre) * rsqrt(variance + rounding_error + epsilon);
}

Expr earlier(Expr x, int64_t by) { return where(position(graph_of(x)) < by, x, shift(x, by)); }

Expr ngram_hash(Expr ids, int64_t order, int64_t rows, int64_t salt) {
  const ir::Label label(ids, "ngram_hash");
  Expr hash = ids + (salt << 32);
  for (int64_t back = 1; back < order; ++back) hash = hash * 0x9E3779B97F4A7C15 + shift(ids, back);
  return scrambled(hash) % rows;
}

Expr document_starts(Expr tokens, int64_t separator) {
  const ir::Label label(tokens, "document_starts");
  return running_max(where(equal(tokens, separator), position(*tokens.graph), 0));
}

Expr rotary_angles(ir::Graph& graph, const ModelConfig& config) {
  const ir::Label label(graph, "rotary");
  std::vector<float> frequencies(config.head_size / 2);
  for (int64_t pair = 0; pair < std::ssize(frequencies); ++pair) {
    frequencies[pair] = static_cast<float>(frequency(config, pair));
  }
  return position(graph) * table(graph, frequencies);
}

Expr rotate(Expr x, Expr angles) {
  const ir::Label label(x, "rotary");
  const int64_t half = angles.cols();
  const Expr signs = where(column(*x.graph, 2 * half) < half, -1.0, 1.0);
  return x * tile(cos(angles), x.cols()) +
         roll(x, 2 * half, half) * tile(tile(sin(angles), 2 * half) * signs, x.cols());
}

}  // namespace stoker
