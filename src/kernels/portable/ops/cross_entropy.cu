// A block takes a row and holds it in registers, 64 logits a thread, so that each logit is read
// once, exponentiated once and written once. A row that is too long for that is taken in stretches,
// and all but the last are read a second time. Bound by memory, if few enough instructions go into
// each logit.
#include <cuda_fp16.h>

#include <algorithm>
#include <cfloat>
#include <climits>

#include "kernels/generated/packs.cuh"
#include "kernels/portable/ops/cross_entropy.h"
#include "kernels/portable/ops/reduce.cuh"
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
    const bool is_whole = first + (kPacks - 1) * kWarpColumns + kPack <= vocab;
    if (__all_sync(kAllLanes, is_whole)) return compute_first(INT_MAX, row + first, cap);
    compute_first(vocab - first, row + first, cap);
  }

  // Only the logits before `count` are real. Where that is a constant, the tests on it vanish.
  template <bool kCapped>
  __device__ __forceinline__ void compute_first(int count, const uint16_t* logits,
                                                Cap<kCapped> cap) {
    constexpr uint32_t kLowest = 0xFF7FFF7F;  // two of the most negative finite bf16
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = {kLowest, kLowest, kLowest, kLowest};
      if (p * kWarpColumns < count)
        packs[p] = *reinterpret_cast<const Pack*>(logits + p * kWarpColumns);
    }
    // Padding that shares a pack with real logits.
    if (count % kPack != 0 && unsigned(count) % kWarpColumns < kPack) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (int i = 0; i < kPack / 2; ++i) {
          uint32_t& pair = reinterpret_cast<uint32_t*>(&packs[p])[i];
          if (p * kWarpColumns + 2 * i + 1 == count) pair = __byte_perm(pair, kLowest, 0x7610);
          if (p * kWarpColumns + 2 * i >= count) pair = kLowest;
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
      const int real = count - p * kWarpColumns;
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

  // `column` counts from the thread's first.
  __device__ void clear(int column) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i) {
        uint32_t& pair = reinterpret_cast<uint32_t*>(&packs[p])[i];
        if (column / 2 == p * kWarpColumns / 2 + i) pair &= column % 2 ? 0xFFFF : 0xFFFF0000;
      }
    }
  }

  __device__ float largest() const {
    __half2 top = {};
#pragma unroll
    for (const Pack& pack : packs) {
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i)
        top = __hmax2_nan(top, reinterpret_cast<const __half2*>(&pack)[i]);
    }
    return __hmax_nan(top.x, top.y);
  }

  // Writes the weights before `count`, times `factor`.
  template <DType kType>
  __device__ __forceinline__ void store(void* to, int64_t first, int count, float factor) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Floats values = (*this)[p] * factor;
      const auto pack = generated::Pack<kType, kPack>::of([&](int i) { return values[i]; });
      if (p * kWarpColumns < count) pack.store(to, first + p * kWarpColumns);
    }
  }

  __device__ Floats operator[](int p) const {
    Floats weights;
#pragma unroll
    for (int i = 0; i < kPack; ++i) weights[i] = reinterpret_cast<const __half*>(&packs[p])[i];
    return weights;
  }
};

// The sum of 2^logit over some logits, as `total` times 2^shift.
struct Odds {
  float shift, total;

  __device__ Odds over_warp() const {
    const float highest = warp_max(shift);
    return {highest, lane_sum(total * fast_exp2(shift - highest))};
  }

  __device__ Odds over_block() const {
    __shared__ Odds by_warp[kWarp];
    const unsigned lane = threadIdx.x % kWarp;
    const Odds own = over_warp();
    if (lane == 0) by_warp[threadIdx.x / kWarp] = own;
    __syncthreads();
    return (lane < blockDim.x / kWarp ? by_warp[lane] : Odds{-FLT_MAX, 0}).over_warp();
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

  // This load is wanted late, but would stall the block there.
  const uint16_t target_logit = row[max(target, 0)];

  Weights weights;
  float shift = -FLT_MAX;
  float total = 0;
  for (int stretch = 0; stretch <= last; ++stretch) {
    weights.compute(row, first_of(stretch), op.vocab, cap);
    const float higher = fmaxf(shift, weights.shift);
    total = total * fast_exp2(shift - higher) + weights.total * fast_exp2(weights.shift - higher);
    shift = higher;
  }
  const Fp8Scale fp8 = op.fp8 ? *op.fp8.scale : Fp8Scale{1, 0};
  const float hit = cap.squashed(__uint_as_float(uint32_t{target_logit} << 16));
  const auto [row_shift, row_total] = Odds{shift, total}.over_block();
  const float log_hit = (cap.factor * hit - row_shift) - log2f(row_total);
  if (threadIdx.x == 0) op.row_loss.as<float>()[blockIdx.x] = target < 0 ? 0 : -kLn2 * log_hit;
  if (op.gradient_scale == 0) return;

  const float scale = target < 0 ? 0 : op.gradient_scale;
  const float at_target = scale * (fast_exp2(log_hit) - 1) * cap.slope(hit);
  const float to_fp8 = 1 / fp8.scale;
  float amax = fabsf(at_target);
  for (int stretch = last; stretch >= 0; --stretch) {
    const int first = first_of(stretch);
    if (stretch < last) weights.compute(row, first, op.vocab, cap);
    const float factor = scale * __fdividef(fast_exp2(weights.shift - row_shift), row_total);
    const unsigned own_column = target - first;
    const bool has_target = own_column < kPacks * kWarpColumns && own_column % kWarpColumns < kPack;
    if (op.fp8) {
      if (has_target) weights.clear(own_column);
      amax = generated::maximum(amax, weights.largest() * fabsf(factor));
      weights.store<DType::e5m2>(op.fp8.plain.data, row_start + first, cols - first,
                                 factor * to_fp8);
      if (has_target)
        op.fp8.plain.as<uint8_t>()[row_start + target] =
            generated::to_fp8_pair<DType::e5m2>(at_target * to_fp8, 0);
    } else {
      weights.store<DType::bf16>(op.logits.data, row_start + first, cols - first, factor);
      if (has_target) op.logits.as<uint16_t>()[row_start + target] = ptx::pack_bf16(at_target, 0);
    }
  }
  // Few warps raise the maximum, and the rest would queue at its address.
  if (op.fp8 && __any_sync(kAllLanes, !(amax <= fp8.amax)))
    generated::raise_amax(op.fp8.scale, amax);
}

template <bool kCapped>
void launch(const CrossEntropy& op, Cap<kCapped> cap, cudaStream_t stream) {
  const int64_t shares = ceil_div(op.logits.cols, kPacks * kPack);
  // The largest block leaves a thread 64 registers, too few for a loop over stretches.
  const bool fits = shares <= kMostThreads;
  const auto kernel =
      fits ? cross_entropy_kernel<kCapped, true> : cross_entropy_kernel<kCapped, false>;
  const int stretches = fits ? 1 : ceil_div(shares, kMostThreads / 2);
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
