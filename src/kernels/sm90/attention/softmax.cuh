#pragma once

#include "kernels/sm90/attention/tiles.cuh"

namespace stoker::kernels::hopper {

// Hides the scores whose column, counted from this thread's first, lies after its row's limit
// (kAfter) or before it.
template <bool kAfter, int kCount>
__device__ __forceinline__ void hide_columns(float (&scores)[kCount], int upper, int lower) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int column = i / 4 * 8 + i % 2;
    const int limit = i / 2 % 2 == 0 ? upper : lower;
    if (kAfter ? column > limit : column < limit) scores[i] = -INFINITY;
  }
}

// The running softmax of a thread's two rows, which it shares with three neighbours. Weights are
// 2^(score * scale - shift). A row's shift follows its maximum only when that has grown by more
// than kSlack, so the output seldom needs rescaling; fp32 and bf16 both have the range to spare.
struct RunningSoftmax {
  static constexpr float kSlack = 8;

  float shift[2];
  float sum[2];     // of this thread's columns only
  float shrink[2];  // what the last update asks of the output so far

  // Turns scores into weights. Each row's first tile must have a visible key.
  template <bool kFirst, int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = row_maximum(scores, row) * scale;
      if constexpr (kFirst) {
        shift[row] = top;
        sum[row] = 0;
      } else {
        const bool moves = top > shift[row] + kSlack;
        shrink[row] = moves ? fast_exp2(shift[row] - top) : 1.0f;
        shift[row] = moves ? top : shift[row];
        sum[row] *= shrink[row];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -shift[i / 2 % 2]));
      sum[i / 2 % 2] += scores[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&output)[kCount]) const {
    if (!__any_sync(0xffffffff, shrink[0] != 1.0f || shrink[1] != 1.0f)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= shrink[i / 2 % 2];
  }

  __device__ __forceinline__ float row_sum(int row) const {
    const float pair = sum[row] + __shfl_xor_sync(0xffffffff, sum[row], 1);
    return pair + __shfl_xor_sync(0xffffffff, pair, 2);
  }

  // Takes both rows' row_sum. Of the four threads that share two rows, the first two write one
  // each.
  __device__ __forceinline__ void store_log_sum_exp(float* all, const Sizes& sizes, Place upper,
                                                    const float (&sums)[2]) const {
    const bool lower = lane_index() % 2;
    const int query = upper.position + 8 * lower;
    const float log2_sum = (lower ? shift[1] : shift[0]) + __log2f(lower ? sums[1] : sums[0]);
    const int64_t sequence = upper.batch * sizes.heads + upper.head;
    store_if(lane_index() % 4 < 2 && query < sizes.length, all + sequence * sizes.length + query,
             log2_sum * (1 / kLog2E));
  }

 private:
  template <int kCount>
  static __device__ __forceinline__ float row_maximum(const float (&scores)[kCount], int row) {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 2 * row + 4; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    float top = fmaxf(even, odd);
    top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 1));
    return fmaxf(top, __shfl_xor_sync(0xffffffff, top, 2));
  }
};

}  // namespace stoker::kernels::hopper
