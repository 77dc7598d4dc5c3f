#pragma once

#include <cuda_bf16.h>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "kernels/launch.h"
#include "kernels/ptx/scalar.cuh"

// Kernels move eight neighbouring elements at a time, which in bf16 is the widest access that a
// thread has, and compute on them in f32. Widths and offsets are therefore multiples of eight.
namespace stoker::kernels {

inline constexpr int kPack = 8;
inline constexpr int kWarp = 32;
inline constexpr int kWarpColumns = kWarp * kPack;
inline constexpr int kThreads = 256;  // in a block, unless a kernel has a reason to differ
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Eight bf16 as they lie in memory. Values that wait in registers take half the room this way.
using Pack = uint4;

// Eight f32, with elementwise arithmetic. A float converts to eight copies of itself.
struct Floats {
  float lanes[kPack];

  __device__ Floats(float value = 0) {
#pragma unroll
    for (float& lane : lanes) lane = value;
  }
  __device__ float& operator[](int i) { return lanes[i]; }
  __device__ float operator[](int i) const { return lanes[i]; }
};

template <typename Function, typename... Inputs>
__device__ Floats map(Function function, const Inputs&... inputs) {
  Floats result;
#pragma unroll
  for (int i = 0; i < kPack; ++i) result[i] = function(inputs[i]...);
  return result;
}

__device__ inline Floats operator+(const Floats& a, const Floats& b) {
  return map([](float x, float y) { return x + y; }, a, b);
}
__device__ inline Floats operator-(const Floats& a, const Floats& b) {
  return map([](float x, float y) { return x - y; }, a, b);
}
__device__ inline Floats operator*(const Floats& a, const Floats& b) {
  return map([](float x, float y) { return x * y; }, a, b);
}
__device__ inline void operator+=(Floats& a, const Floats& b) { a = a + b; }

__device__ inline float sum_of(const Floats& x) {
  float total = x[0];
#pragma unroll
  for (int i = 1; i < kPack; ++i) total += x[i];
  return total;
}

__device__ inline float dot(const Floats& a, const Floats& b) { return sum_of(a * b); }

__device__ inline Floats widen(const Pack& pack) {
  const uint32_t pairs[] = {pack.x, pack.y, pack.z, pack.w};
  Floats result;
#pragma unroll
  for (int i = 0; i < kPack / 2; ++i) {
    result[2 * i] = __uint_as_float(pairs[i] << 16);
    result[2 * i + 1] = __uint_as_float(pairs[i] & 0xFFFF0000);
  }
  return result;
}

__device__ inline Pack narrow(const Floats& x) {
  const auto pair = [&](int i) { return ptx::pack_bf16(x[i], x[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// `at` counts elements from the tensor's start. What is not wanted reads as zeros.
__device__ inline Pack load_pack(const Tensor& tensor, int64_t at, bool wanted = true) {
  return wanted ? *reinterpret_cast<const Pack*>(tensor.as<uint16_t>() + at) : Pack{};
}

// Starts a later load on its way to the L2 cache, which unlike the load itself takes no registers.
__device__ inline void prefetch(const Tensor& tensor, int64_t at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(tensor.as<uint16_t>() + at));
}

__device__ inline void store_pack(const Tensor& tensor, int64_t at, const Pack& pack) {
  *reinterpret_cast<Pack*>(tensor.as<uint16_t>() + at) = pack;
}

__device__ inline Floats load(const Tensor& tensor, int64_t at) {
  return widen(load_pack(tensor, at));
}

__device__ inline void store(const Tensor& tensor, int64_t at, const Floats& x) {
  store_pack(tensor, at, narrow(x));
}

__device__ inline Floats load_f32(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  Floats x;
  x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w;
  x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
  return x;
}

__device__ inline void store_f32(float* to, const Floats& x) {
  reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// For the plain kernels, in which each thread takes one pack: how many blocks cover a tensor, and
// where this thread's pack starts.
inline unsigned blocks_for_packs(int64_t elements) { return ceil_div(elements, kThreads * kPack); }
__device__ inline int64_t pack_start() { return thread_index() * kPack; }

}  // namespace stoker::kernels
