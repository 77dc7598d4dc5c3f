#pragma once

#include "kernels/sm90/gemm/boxes.cuh"
#include "kernels/sm90/gemm/epilogue_math.cuh"

namespace stoker::kernels::sm90 {

// A SoftmaxOdds for a thread's two rows of each block. A tile's columns make one sum.
template <bool kCapped>
class Odds {
 public:
  __device__ void start_tile(const FusedArguments& args, int row) {
#pragma unroll
    for (int i = 0; i < 2 * kTileBlocks; ++i) {
      const int own_row = row + i / 2 * kPanelRows + i % 2 * 8 + lane_index() / 4;
      target_scores_[i / 2][i % 2] = __ldg(args.target_scores + std::min(own_row, args.m - 1));
    }
  }

  __device__ void apply(const FusedArguments& args, float* values, int block, int row,
                        int column) const {
    float sums[2] = {};
    if (column + kTileColumns <= args.vocab) {
      exponentiate<false>(args, values, block, sums, 0);
    } else {
      exponentiate<true>(args, values, block, sums, args.vocab - column - lane_index() % 4 * 2);
    }
    store_row_sums(sums, args.odds_sums + int64_t{column / kTileColumns} * args.m, row, args.m);
  }

 private:
  static_assert(kTileColumns == kOddsPerSum);

  // With kRagged, `real_columns` counts from this lane's first.
  template <bool kRagged>
  __device__ void exponentiate(const FusedArguments& args, float* values, int block,
                               float (&sums)[2], int real_columns) const {
    using ptx::kLog2E;
    const float factor = kCapped ? args.cap * kLog2E : kLog2E;
    const float shifts[2] = {(target_scores_[block][0] + kOddsShift) * kLog2E,
                             (target_scores_[block][1] + kOddsShift) * kLog2E};
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; ++i) {
      const float x = kCapped ? fast_tanh(values[i] * args.inverse_cap) : values[i];
      const float power = fmaf(x, factor, -shifts[i / 2 % 2]);
      float odds = ptx::fast_exp2(min_or_nan(power, kLargestLogOdds * kLog2E));
      if (kRagged && i / 4 * 8 + i % 2 >= real_columns) odds = 0;
      sums[i / 2 % 2] += odds;
      values[i] = kCapped ? odds * fmaf(-x, x, 1) : odds;
    }
  }

  float target_scores_[kTileBlocks][2];
};

}  // namespace stoker::kernels::sm90
