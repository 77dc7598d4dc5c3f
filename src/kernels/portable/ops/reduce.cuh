#pragma once

#include <bit>

#include "kernels/portable/ops/pack.cuh"
#include "kernels/portable/ops/sums.h"

// Sums across threads. Each adds in a fixed order and gives the result to every thread in it.
namespace stoker::kernels {

// Over each aligned group of `lanes` threads, a power of two. The whole warp must call it.
__device__ inline float lane_sum(float value, int lanes = kWarp) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < lanes) value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

__device__ inline float warp_max(float value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Gives lane i of every warp the value that warp i passed in.
__device__ inline float exchange_between_warps(float value, float otherwise) {
  __shared__ float by_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  __syncthreads();
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lane < blockDim.x / kWarp ? by_warp[lane] : otherwise;
}

__device__ inline float block_sum(float value) {
  return lane_sum(exchange_between_warps(lane_sum(value), 0));
}

__device__ inline float block_max(float value) {
  return warp_max(exchange_between_warps(warp_max(value), -INFINITY));
}

// Several sums at once, for blocks of a few warps. While a lane holds more than one value it hands
// half of them to a partner, so eight sums take nine shuffles and not forty.
template <int kCount>
__device__ void block_sums(float (&values)[kCount]) {
  static_assert(std::has_single_bit(unsigned{kCount}) && kCount <= kWarp);
  __shared__ __align__(16) float by_warp[kWarp][kCount];
  constexpr int kLanesEach = kWarp / kCount;
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool upper = lane & half * kLanesEach;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= half) break;
      const float given = upper ? values[i] : values[half + i];
      const float kept = upper ? values[half + i] : values[i];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, half * kLanesEach);
    }
  }
  const float mine = lane_sum(values[0], kLanesEach);
  __syncthreads();
  if (lane % kLanesEach == 0) by_warp[threadIdx.x / kWarp][lane / kLanesEach] = mine;
  __syncthreads();
  float total = 0;
#pragma unroll 2
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) total += by_warp[warp][lane % kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = __shfl_sync(kAllLanes, total, i);
}

// For blocks of kThreads in two dimensions: the sum over threadIdx.y, given to threadIdx.y == 0.
__device__ inline Floats sum_down_block(Floats value) {
  __shared__ __align__(16) float all[kThreads * kPack];
  store_f32(all + (threadIdx.y * blockDim.x + threadIdx.x) * kPack, value);
  __syncthreads();
  if (threadIdx.y > 0) return {};
  for (unsigned y = 1; y < blockDim.y; ++y) {
    value += load_f32(all + (y * blockDim.x + threadIdx.x) * kPack);
  }
  return value;
}

}  // namespace stoker::kernels
