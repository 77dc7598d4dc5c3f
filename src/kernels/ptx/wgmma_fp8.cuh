#pragma once

#include "core/dtype.h"
#include "kernels/ptx/wgmma.cuh"

// The FP8 warpgroup product: d (64 x N, fp32) += a (64 x 32) * b (32 x N). Operands in shared
// memory must be Major::k. The tensor cores keep only about 14 bits of the running sum.
//
// In the register form, thread t holds four consecutive k in each of a[0] ... a[3]:
//   row 16 (t / 32) + (t % 32) / 4 + 8 (i % 2),  k from 4 (t % 4) + 16 (i / 2).
namespace stoker::kernels::ptx {

#define STOKER_FP8_PRODUCT(N, COUNT, TYPES, OPERANDS, FLAG, ...)                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k32.f32." TYPES " {" STOKER_NAMES_##COUNT "}, " OPERANDS ", p, 1, 1; }"           \
               : STOKER_BIND_##COUNT(d)                                                           \
               : __VA_ARGS__, "r"(int{accumulate}))

#define STOKER_FP8_PRODUCT_BY_TYPE(N, COUNT, ...)           \
  static_assert(kA == DType::e4m3 || kB == DType::e4m3);    \
  if constexpr (kA == DType::e5m2) {                        \
    STOKER_FP8_PRODUCT(N, COUNT, "e5m2.e4m3", __VA_ARGS__); \
  } else if constexpr (kB == DType::e5m2) {                 \
    STOKER_FP8_PRODUCT(N, COUNT, "e4m3.e5m2", __VA_ARGS__); \
  } else {                                                  \
    STOKER_FP8_PRODUCT(N, COUNT, "e4m3.e4m3", __VA_ARGS__); \
  }

template <DType kA, DType kB>
__device__ __forceinline__ void wgmma_fp8_ss(float (&d)[64], uint64_t a, uint64_t b,
                                             bool accumulate){
    STOKER_FP8_PRODUCT_BY_TYPE(128, 64, "%64, %65", "%66", "l"(a), "l"(b))}

#define STOKER_DEFINE_FP8_RS(N, COUNT, OPERANDS, FLAG)                                           \
  template <DType kA, DType kB>                                                                  \
  __device__ __forceinline__ void wgmma_fp8_rs(float (&d)[COUNT], const uint32_t* a, uint64_t b, \
                                               bool accumulate) {                                \
    STOKER_FP8_PRODUCT_BY_TYPE(N, COUNT, OPERANDS, FLAG, "r"(a[0]), "r"(a[1]), "r"(a[2]),        \
                               "r"(a[3]), "l"(b))                                                \
  }

STOKER_DEFINE_FP8_RS(160, 80, "{%80, %81, %82, %83}, %84", "%85")
    STOKER_DEFINE_FP8_RS(192, 96, "{%96, %97, %98, %99}, %100", "%101")
        STOKER_DEFINE_FP8_RS(256, 128, "{%128, %129, %130, %131}, %132", "%133")

#undef STOKER_DEFINE_FP8_RS
#undef STOKER_FP8_PRODUCT_BY_TYPE
#undef STOKER_FP8_PRODUCT

}  // namespace stoker::kernels::ptx
