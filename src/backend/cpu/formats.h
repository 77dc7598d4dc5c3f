#pragma once

#include <span>

#include "backend/cpu/context.h"

// Narrow formats are simulated: values are rounded exactly as on a GPU, and the arithmetic is f32.
// So the CPU can run a GPU's schedule too, as its reference.
namespace stoker::cpu {

// `count` neighbouring elements of a tensor, from element `first`. FP8 is times `scale`.
void read_elements(const Tensor& from, int64_t first, int64_t count, float scale, float* to);
void write_elements(const float* from, int64_t count, const Tensor& to, int64_t first);

// For values of at least 0. Compared as integers a NaN wins, and a diverged run must not lose it.
inline float larger_magnitude(float x, float y) {
  return std::bit_cast<float>(std::max(std::bit_cast<uint32_t>(x), std::bit_cast<uint32_t>(y)));
}

void raise_amax(Fp8Scale& scale, std::span<const float> magnitudes);

// Writes one row of whichever copies are present, and gives its largest magnitude.
float cast_row(const float* from, int64_t row, int64_t cols, const Fp8Output& to);

// An operand's real values. `scale` is read when it is FP8.
Matrix widen(Context& cpu, Value operand, Value scale = {});

// Where to compute a result in f32, and the step that puts it in its place.
Matrix result_of(Context& cpu, Value out);
void put_in_place(Context& cpu, Matrix result, Value out);

// Writes whichever copies are present.
void quantize(Context& cpu, Matrix x, const Fp8Values& fp8);

}  // namespace stoker::cpu
