// A block takes a row and holds it in registers, 64 logits a thread, so that each logit is read
// once, exponentiated once and written once. A row that is too long for that is taken in stretches,
// and all but the last are read a second time. Bound by memory.
#include <cuda_fp16.h>

#include <algorithm>
#include <cfloat>

#include "kernels/portable/ops/cross_entropy.h"
#include "kernels/portable/ops/fp8_writer.cuh"
#include "kernels/ptx/scalar.cuh"

namespace stoker::kernels {
namespace {

constexpr int kPacks = 8;
constexpr int kMostThreads = 1024;
constexpr float kLn2 = 0.6931471806F;
constexpr float kHeadroom = 15;  // weights reach 2^15, to use all of fp16's range

using ptx::fast_exp2;
using ptx::fast_tanh;
using ptx::kLog2E;

// A logit after the cap is `factor * squashed(logit)` in base two.
template <bool kCapped>
struct Cap {
  float factor, inverse;
  __device__ float squashed(float logit) const {
    return kCapped ? fast_tanh(logit * inverse) : logit;
  }
  __device__ float slope(float squashed) const { return kCapped ? 1 - squashed * squashed : 1; }
};

// One thread's share of a stretch of the row. Weights are 2^(logit - shift), each thread with its
// own shift, so none waits for the row's maximum. They are kept times the cap's slope, in fp16,
// which is eight times as precise as the bf16 that they end in.
struct Weights {
  Pack packs[kPacks];
  float shift;
  float total;

  template <bool kCapped>
  __device__ void compute(const uint16_t* row, int first, int vocab, Cap<kCapped> cap) {
    constexpr uint32_t kLowest = 0xFF7FFF7F;  // two of the most negative finite bf16
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = {kLowest, kLowest, kLowest, kLowest};
      if (first + p * kWarpColumns < vocab) {
        packs[p] = *reinterpret_cast<const Pack*>(row + first + p * kWarpColumns);
      }
    }
    // Padding that shares a pack with real logits.
    if (const int real = vocab - first;
        real % kPack != 0 && unsigned(real) % kWarpColumns < kPack) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (int i = 0; i < kPack / 2; ++i) {
          uint32_t& pair = reinterpret_cast<uint32_t*>(&packs[p])[i];
          if (p * kWarpColumns + 2 * i + 1 == real) pair = __byte_perm(pair, kLowest, 0x7610);
          if (p * kWarpColumns + 2 * i >= real) pair = kLowest;
        }
      }
    }
    __nv_bfloat162 top = __float2bfloat162_rn(-1e30F);
#pragma unroll
    for (const Pack& pack : packs) {
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i) {
        top = __hmax2(top, reinterpret_cast<const __nv_bfloat162*>(&pack)[i]);
      }
    }
    shift = cap.factor * cap.squashed(fmaxf(__low2float(top), __high2float(top))) - kHeadroom;
    total = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int real = vocab - first - p * kWarpColumns;
      if (real <= 0) {
        packs[p] = {};
        continue;
      }
      const Floats squashed = map([&](float x) { return cap.squashed(x); }, widen(packs[p]));
      Floats weights = map(fast_exp2, squashed * cap.factor - shift);
      if (kCapped && real < kPack) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) weights[i] = i < real ? weights[i] : 0;
      }
      total += sum_of(weights);
      weights = weights * map([&](float x) { return cap.slope(x); }, squashed);
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i) {
        reinterpret_cast<__half2*>(&packs[p])[i] =
            __floats2half2_rn(weights[2 * i], weights[2 * i + 1]);
      }
    }
  }

  __device__ Floats operator[](int p) const {
    Floats weights;
#pragma unroll
    for (int i = 0; i < kPack; ++i) weights[i] = reinterpret_cast<const __half*>(&packs[p])[i];
    return weights;
  }
};

template <bool kCapped, bool kOneStretch>
__global__ void __launch_bounds__(kOneStretch ? kMostThreads : kMostThreads / 2)
    cross_entropy_kernel(const __grid_constant__ CrossEntropy op, Cap<kCapped> cap, int stretches) {
  const int cols = op.logits.cols;
  const int64_t row_start = int64_t{blockIdx.x} * cols;
  const uint16_t* row = op.logits.as<uint16_t>() + row_start;
  const int last = kOneStretch ? 0 : stretches - 1;
  const auto first_of = [&](int stretch) {
    const int thread = stretch * blockDim.x + threadIdx.x;
    return thread / kWarp * kPacks * kWarpColumns + thread % kWarp * kPack;
  };
  const int target = op.targets.as<int32_t>()[blockIdx.x];

  // These loads are wanted late, but would stall the block there.
  const uint16_t target_logit = row[max(target, 0)];
  Fp8Writer fp8(op.fp8);

  Weights weights;
  float shift = -FLT_MAX;
  float total = 0;
  for (int stretch = 0; stretch <= last; ++stretch) {
    weights.compute(row, first_of(stretch), op.vocab, cap);
    const float higher = fmaxf(shift, weights.shift);
    total = total * fast_exp2(shift - higher) + weights.total * fast_exp2(weights.shift - higher);
    shift = higher;
  }
  const float hit = cap.squashed(__uint_as_float(uint32_t{target_logit} << 16));
  const float row_shift = block_max(shift);
  const float row_total = block_sum(total * fast_exp2(shift - row_shift));
  const float log_hit = (cap.factor * hit - row_shift) - log2f(row_total);
  if (threadIdx.x == 0) op.row_loss.as<float>()[blockIdx.x] = target < 0 ? 0 : -kLn2 * log_hit;
  if (op.gradient_scale == 0) return;

  const float scale = target < 0 ? 0 : op.gradient_scale;
  const float at_target = scale * (fast_exp2(log_hit) - 1) * cap.slope(hit);
  for (int stretch = last; stretch >= 0; --stretch) {
    if (stretch < last) weights.compute(row, first_of(stretch), op.vocab, cap);
    const float factor = scale * __fdividef(fast_exp2(weights.shift - row_shift), row_total);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int col = first_of(stretch) + p * kWarpColumns;
      if (col >= cols) break;
      Floats gradient = weights[p] * factor;
      if (col == (target & -kPack)) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) gradient[i] = col + i == target ? at_target : gradient[i];
      }
      if (!op.fp8) store(op.logits, row_start + col, gradient);
      fp8.put(row_start + col, gradient);
    }
  }
  fp8.finish();
}

template <bool kCapped>
void launch(const CrossEntropy& op, Cap<kCapped> cap, cudaStream_t stream) {
  const int64_t shares = ceil_div(op.logits.cols, kPacks * kPack);
  auto kernel = cross_entropy_kernel<kCapped, false>;
  int stretches = ceil_div(shares, kMostThreads / 2);
  // The largest block leaves a thread 64 registers, too few for the cap or a loop over stretches.
  if constexpr (!kCapped) {
    if (shares <= kMostThreads) {
      kernel = cross_entropy_kernel<false, true>;
      stretches = 1;
    }
  }
  const int threads = round_up(ceil_div(shares, stretches), kWarp);
  kernel<<<op.logits.rows, threads, 0, stream>>>(op, cap, stretches);
  check_launch("cross_entropy");
}

}  // namespace

void cross_entropy(const CrossEntropy& op, cudaStream_t stream) {
  if (op.cap > 0) {
    launch(op, Cap<true>{op.cap * kLog2E, 1 / op.cap}, stream);
  } else {
    launch(op, Cap<false>{kLog2E, 1}, stream);
  }
}

}  // namespace stoker::kernels
