#pragma once

#include "core/kinds.h"
#include "kernels/ptx/scalar.cuh"

// The epilogues' functions of one value. Each takes at most one special-function instruction, whose
// error is far below bf16's rounding.
namespace stoker::kernels::sm90 {

using ptx::fast_tanh;

__device__ __forceinline__ float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf these keep a NaN, which a diverged run must not lose.
__device__ __forceinline__ float min_or_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// For x of at least 0. Compared as integers, negative values lose and a NaN wins, and one
// instruction takes all three. A cast in C++ would make nvcc hold the accumulators as integers, and
// copy them.
__device__ __forceinline__ float largest_positive(float x, float y, float z) {
  asm("{ .reg .b32 x, y, z; mov.b32 x, %0; mov.b32 y, %1; mov.b32 z, %2;"
      "  max.s32 x, x, y; max.s32 x, x, z; mov.b32 %0, x; }"
      : "+f"(x)
      : "f"(y), "f"(z));
  return x;
}

__device__ __forceinline__ float fast_sigmoid(float x) { return 0.5F * fast_tanh(0.5F * x) + 0.5F; }

inline constexpr float kGeluLinear = 0.7978845608F;  // sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// gelu(x) / x
__device__ __forceinline__ float gelu_gate(float x) {
  return 0.5F * fast_tanh(x * (kGeluLinear + kGeluCubic * (x * x))) + 0.5F;
}

// With u the argument of the tanh t, the slope is (1 + t) (1 + (1 - t) x u') / 2, and x u' is
// 3 u - 2 kGeluLinear x.
__device__ __forceinline__ float times_gelu_slope(float gradient, float x) {
  const float u = x * (kGeluLinear + kGeluCubic * (x * x));
  const float t = fast_tanh(u);
  const float third = fmaf(x, -2 * kGeluLinear / 3, u);
  return fmaf(gradient, t, gradient) * fmaf(fmaf(t, -1.5F, 1.5F), third, 0.5F);
}

// The sum over the four lanes that hold one row of accumulators.
__device__ __forceinline__ float sum_over_row(float value) {
  value += __shfl_xor_sync(0xffffffff, value, 1);
  return value + __shfl_xor_sync(0xffffffff, value, 2);
}

// Adds up the threads' parts of their upper and lower rows, and stores each total at to[its row].
// `row` is the warp's first.
__device__ __forceinline__ void store_row_sums(const float (&parts)[2], float* to, int row,
                                               int rows) {
  const int lane = threadIdx.x % 32;
  const float upper = sum_over_row(parts[0]), lower = sum_over_row(parts[1]);
  const int own_row = row + lane / 4 + lane % 2 * 8;
  ptx::store_if(lane % 4 < 2 && own_row < rows, to + own_row, lane % 2 ? lower : upper);
}

}  // namespace stoker::kernels::sm90
