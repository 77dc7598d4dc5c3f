#pragma once

#include "kernels/sm90/gemm/boxes.cuh"
#include "kernels/sm90/gemm/epilogue_math.cuh"

namespace stoker::kernels::sm90 {

// What turns the accumulators into real values.
template <Recipe kRecipe>
__device__ __forceinline__ float product_scale(const FusedArguments& args) {
  return is_fp8(kRecipe.type) ? args.a_scale->scale * args.b_scale->scale : 1;
}

// Writes a warp's boxes of the result in whichever of bf16 and FP8 are wanted, and keeps their
// largest magnitude for the FP8 scale.
template <Recipe kRecipe, int kSlots>
class ResultWriter : public BoxWriter<kSlots> {
 public:
  __device__ ResultWriter(const FusedArguments& args, uint32_t slots)
      : BoxWriter<kSlots>(slots), args_(args) {
    if (wants_fp8()) fp8_factor_ = 1 / args.fp8_scale->scale;
  }

  __device__ float fp8_factor() const { return fp8_factor_; }

  // Where the recipe prescales, `values` are already times fp8_factor().
  __device__ void write(const float* values, int row, int column, int half = 0) {
    if (!kRecipe.may_write_fp8() || args_.has_out) write_out(values, row, column, half);
    if (!wants_fp8()) return;
    // Rows past the end hold the bias alone, and must not count.
    const float upper = largest_in_row(values, 0), lower = largest_in_row(values, 1);
    if (row + lane_index() / 4 < args_.m) amax_ = max_or_nan(amax_, upper);
    if (row + lane_index() / 4 + 8 < args_.m) amax_ = max_or_nan(amax_, lower);
    if (!kRecipe.has_norm() || args_.has_fp8) {
      this->template write_fp8<kRecipe.fp8_result(), kRectifies>(
          values, kRecipe.prescales() ? 1 : fp8_factor_, args_.fp8[half], row, column);
    }
  }

  __device__ void finish() {
    if (wants_fp8()) {
      if constexpr (kRecipe.prescales()) amax_ *= args_.fp8_scale->scale;
      // Magnitudes order as their bits do.
      const uint32_t largest = __reduce_max_sync(0xffffffff, __float_as_uint(amax_));
      if (lane_index() == 0)
        atomicMax(reinterpret_cast<uint32_t*>(&args_.fp8_scale->amax), largest);
    }
    this->drain();
  }

 private:
  static constexpr bool kRectifies = kRecipe.prescales() && !kRecipe.derivative;

  __device__ void write_out(const float* values, int row, int column, int half) {
    if constexpr (kRecipe.prescales()) {
      const float scale = wants_fp8() ? args_.fp8_scale->scale : 1;
      float real[kBoxValues];
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        real[i] = (kRectifies ? max_or_nan(values[i], 0) : values[i]) * scale;
      }
      this->write_bf16(real, args_.out[half], row, column);
    } else {
      this->write_bf16(values, args_.out[half], row, column);
    }
  }

  __device__ static float largest_in_row(const float* values, int lower) {
    float largest = 0;
#pragma unroll
    for (int i = 2 * lower; i < kBoxValues; i += 4) {
      if constexpr (kRectifies) {
        largest = largest_positive(largest, values[i], values[i + 1]);
      } else {
        largest = max_or_nan(max_or_nan(largest, fabsf(values[i])), fabsf(values[i + 1]));
      }
    }
    return largest;
  }

  __device__ bool wants_fp8() const { return kRecipe.may_write_fp8() && args_.fp8_scale; }

  const FusedArguments& args_;
  float fp8_factor_ = 1, amax_ = 0;
};

}  // namespace stoker::kernels::sm90
