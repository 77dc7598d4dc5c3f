#pragma once

#include "kernels/sm90/attention/tiles.cuh"

// Arithmetic on transposed scores, which have a row for each key and a column for each query.
namespace stoker::kernels::hopper {

// The statistic of the query that accumulator i belongs to.
template <typename T, int kRows>
__device__ __forceinline__ T of_column(const T (&statistic)[kRows], int i) {
  struct alignas(8) Pair {
    T values[2];
  };
  const Pair pair = reinterpret_cast<const Pair*>(statistic)[i / 4 * 4 + lane_index() % 4];
  return pair.values[i % 2];
}

// Whether a query of the tile at `query` is blind to one of the warp's keys, which start at `key`.
template <int kRows>
__device__ __forceinline__ bool is_on_edge(const QueryStatistics<kRows>& statistics, int key,
                                           int query) {
  return __any_sync(0xffffffff,
                    key + kWarpRows - 1 > query || key < statistics.first_key[kRows - 1]);
}

template <int kRows>
__device__ __forceinline__ void hide_unseen_keys(float (&scores)[kRows / 2],
                                                 const QueryStatistics<kRows>& statistics,
                                                 int upper_key, int query) {
  const int diagonal = upper_key - query - 2 * (lane_index() % 4);
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int down = i / 2 % 2 * 8;
    const bool future = diagonal > i / 4 * 8 + i % 2 - down;
    const bool too_early = upper_key + down < of_column(statistics.first_key, i);
    if (future | too_early) scores[i] = -__int_as_float(0x7f800000);
  }
}

template <int kRows>
__device__ __forceinline__ void pack_weights(uint32_t (&weights)[kRows / 4],
                                             float (&scores)[kRows / 2],
                                             const QueryStatistics<kRows>& statistics,
                                             float log2_scale) {
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    scores[i] = fast_exp2(fmaf(scores[i], log2_scale, -of_column(statistics.log2_sum, i)));
  }
  pack_all(weights, scores);
}

template <int kRows>
__device__ __forceinline__ void pack_score_gradients(uint32_t (&gradients)[kRows / 4],
                                                     const uint32_t (&weights)[kRows / 4],
                                                     const float (&d_weights)[kRows / 2],
                                                     const QueryStatistics<kRows>& statistics) {
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    const float low = d_weights[2 * i] - of_column(statistics.delta, 2 * i);
    const float high = d_weights[2 * i + 1] - of_column(statistics.delta, 2 * i + 1);
    gradients[i] = pack_bf16(low * __uint_as_float(weights[i] << 16),
                             high * __uint_as_float(weights[i] & 0xffff0000));
  }
}

}  // namespace stoker::kernels::hopper
