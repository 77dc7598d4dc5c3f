#pragma once

#include <cstdint>

// Single instructions of sm_80 and later that CUDA has no plain name for.
namespace stoker::kernels::ptx {

// Two bf16 values in one register, as matrix instructions take them.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Within 2^-11 of tanh, relatively, which is a quarter of bf16's rounding.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline constexpr float kLog2E = 1.44269504F;  // e^x = fast_exp2(x * kLog2E)

// Gives zero where exp2f would spend instructions on a subnormal result.
__device__ __forceinline__ float fast_exp2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

// No branch. One that may diverge costs the loop around it the use of uniform registers.
__device__ __forceinline__ void store_if(bool wanted, float* to, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(to), "f"(value)
      : "memory");
}

}  // namespace stoker::kernels::ptx
