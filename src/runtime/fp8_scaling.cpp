#include "runtime/fp8_scaling.h"

#include <algorithm>
#include <cmath>

namespace stoker {
namespace {

// e5m2 holds gradients, which jump from step to step, and it has range to spare.
float headroom(DType dtype) { return dtype == DType::e5m2 ? 16 : 4; }
float most_unused_range(DType dtype) { return dtype == DType::e5m2 ? 0x1p12F : 0x1p6F; }

// Keeps the product of two scales, and a scale's reciprocal, within f32.
constexpr int kWidestExponent = 60;

float power_of_two_above(float value) {
  const float exponent = std::ceil(std::log2(value));
  return std::exp2(std::clamp<float>(exponent, -kWidestExponent, kWidestExponent));
}

}  // namespace

Fp8Scale first_fp8_scale(DType dtype, int64_t step_tokens) {
  // The loss is a mean, so its gradients start at about 1 / step_tokens.
  const float expected = dtype == DType::e5m2 ? 1 / static_cast<float>(step_tokens) : 8;
  return {power_of_two_above(expected * headroom(dtype) / largest_fp8(dtype)), 0};
}

AdaptedScale adapt_fp8_scale(Fp8Scale used, DType dtype) {
  // Zeros say nothing of the scale, and the loss reports what is not finite.
  if (used.amax == 0 || !std::isfinite(used.amax)) return {{used.scale, 0}, false};
  const float scale = power_of_two_above(used.amax / largest_fp8(dtype) * headroom(dtype));
  const bool was_clipped = used.amax > used.scale * largest_fp8(dtype);
  return {{scale, 0}, was_clipped || used.scale > scale * most_unused_range(dtype)};
}

}  // namespace stoker
