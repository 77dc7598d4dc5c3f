#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "kernels/generated/arguments.h"
#include "kernels/ptx/scalar.cuh"

#define STOKER_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// The scalar ops and number formats of generated kernels. Most take one special-function
// instruction, whose error is far below bf16's rounding.
namespace stoker::kernels::generated {

using ptx::fast_exp2;
using ptx::fast_tanh;

inline constexpr uint32_t kAllLanes = 0xffffffff;

#define STOKER_ONE_INSTRUCTION(name, instruction)  \
  __device__ __forceinline__ float name(float x) { \
    asm(instruction " %0, %0;" : "+f"(x));         \
    return x;                                      \
  }
STOKER_ONE_INSTRUCTION(fast_sqrt, "sqrt.approx.ftz.f32")
STOKER_ONE_INSTRUCTION(fast_rsqrt, "rsqrt.approx.ftz.f32")
STOKER_ONE_INSTRUCTION(fast_reciprocal, "rcp.approx.ftz.f32")
STOKER_ONE_INSTRUCTION(fast_sin, "sin.approx.ftz.f32")
STOKER_ONE_INSTRUCTION(fast_cos, "cos.approx.ftz.f32")
#undef STOKER_ONE_INSTRUCTION

__device__ __forceinline__ float sigmoid(float x) {
  return fast_reciprocal(1 + fast_exp2(-ptx::kLog2E * x));
}

// Half the special-function work, for an error of up to 2^-12.
__device__ __forceinline__ float fast_sigmoid(float x) { return 0.5F * fast_tanh(0.5F * x) + 0.5F; }

// Unlike fminf and fmaxf these keep a NaN, which a diverged run must not lose.
__device__ __forceinline__ float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ int64_t minimum(int64_t x, int64_t y) { return y < x ? y : x; }
__device__ __forceinline__ int64_t maximum(int64_t x, int64_t y) { return x < y ? y : x; }

// For values of at least 0. Compared as integers a NaN wins, and one instruction takes all three. A
// cast in C++ would make the compiler hold the accumulators as integers, and copy them.
__device__ __forceinline__ float largest_positive(float x, float y, float z) {
  asm("{ .reg .b32 x, y, z; mov.b32 x, %0; mov.b32 y, %1; mov.b32 z, %2;"
      "  max.s32 x, x, y; max.s32 x, x, z; mov.b32 %0, x; }"
      : "+f"(x)
      : "f"(y), "f"(z));
  return x;
}

__device__ __forceinline__ int64_t modulo(int64_t x, int64_t y) {
  const int64_t rest = y == 0 || y == -1 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

__device__ __forceinline__ int64_t clamped_index(int64_t x, int64_t count) {
  return maximum(minimum(x, count - 1), int64_t{0});
}

__device__ __forceinline__ int64_t clamped_index(float x, int64_t count) {
  return clamped_index(int64_t{__float2int_rz(x)}, count);
}

__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000);
}
__device__ __forceinline__ float round_to_bf16(float x) { return high_bf16(ptx::pack_bf16(0, x)); }

// Before sm_89 an FP8 number is an f32 with its exponent shifted and its mantissa cut.
template <DType kType>
struct Fp8Bits {
  static constexpr int kCut = kType == DType::e4m3 ? 20 : 21;
  static constexpr float kBias = kType == DType::e4m3 ? 0x1p120F : 0x1p112F;

  __device__ static uint32_t encode(float x) {
    if (x != x) return 0x7f;
    const uint32_t bits = __float_as_uint(fminf(fabsf(x), largest_fp8(kType)) * (1 / kBias));
    const uint32_t rounded = bits + (1 << (kCut - 1)) - 1 + (bits >> kCut & 1);
    return rounded >> kCut | (__float_as_uint(x) >> 24 & 0x80);
  }

  __device__ static float decode(uint32_t code) {
    return __uint_as_float((code & 0x7f) << kCut | (code & 0x80) << 24) * kBias;
  }
};

template <DType kType>
__device__ __forceinline__ uint16_t to_fp8_pair(float low, float high) {
  uint16_t pair;
#if __CUDA_ARCH__ >= 890
  if constexpr (kType == DType::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
#else
  pair = Fp8Bits<kType>::encode(low) | Fp8Bits<kType>::encode(high) << 8;
#endif
  return pair;
}

template <DType kType>
__device__ __forceinline__ float2 from_fp8_pair(uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  if constexpr (kType == DType::e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  }
  float2 values;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(halves));
  return values;
#else
  return {Fp8Bits<kType>::decode(pair), Fp8Bits<kType>::decode(pair >> 8)};
#endif
}

// Swaps a lane's part of a sum or a maximum with its neighbour's, which changes no result. ptxas
// must then have computed it, where it would put that off and keep the terms.
__device__ __forceinline__ void settle(float& part) { part = __shfl_xor_sync(kAllLanes, part, 1); }

// The whole warp calls this. Magnitudes order as their bits do.
__device__ __forceinline__ void raise_amax(Fp8Scale* scale, float magnitude,
                                           uint32_t thread = threadIdx.x +
                                                             threadIdx.y * blockDim.x) {
  const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(magnitude));
  if (thread % 32 == 0) {
    atomicMax(reinterpret_cast<uint32_t*>(&scale->amax), bits);
  }
}

// A ColumnMap.
template <uint32_t kPeriod, uint32_t kGroup, uint32_t kRollGroup = 1, uint32_t kRollBy = 0>
constexpr uint32_t mapped(uint32_t column) {
  return (column - column % kRollGroup + (column + kRollBy) % kRollGroup) % kPeriod / kGroup;
}

}  // namespace stoker::kernels::generated
