#pragma once

#include <cuda_bf16.h>

#include "kernels/generated/packs.cuh"
#include "kernels/sm90/attention/tiles.cuh"

// The forward pass's FP8 copy of its result, for the matmul that follows.
namespace stoker::kernels::hopper {

struct OutCast {
  uint8_t* to;
  int64_t pitch;
  int head_size;
  Fp8Scale* scale;

  __device__ explicit operator bool() const { return scale != nullptr; }
};

// One warp's part. It reads back the bf16 rows that it staged, eight channels to a lane, so the
// stores fill whole sectors.
template <int kHeadSize>
class OutCaster {
 public:
  __device__ explicit OutCaster(const OutCast& out)
      : factor_(out ? generated::fast_reciprocal(out.scale->scale) : 0) {}

  __device__ __forceinline__ void cast(const OutCast& out, const Sizes& sizes, Place at,
                                       const unsigned char* staged) {
    const int piece = lane_index() % kRowLanes, first_row = lane_index() / kRowLanes;
    const int rows = piece * kValues < out.head_size ? sizes.length - at.position - first_row : 0;
    uint8_t* to = out.to +
                  (int64_t{at.batch} * sizes.length + at.position + first_row) * out.pitch +
                  at.head * out.head_size + piece * kValues;
    staged += piece / kPanelLanes * kWarpPanelBytes;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kWarpThreads / kRowLanes) {
      const auto values = generated::Pack<DType::bf16, kValues>::load(
          staged + swizzled_offset(first_row + row, piece % kPanelLanes), 0, row < rows);
      const auto codes =
          generated::Pack<DType::e4m3, kValues>::of([&](int i) { return values[i] * factor_; });
      if (row < rows) codes.store(to, row * out.pitch);
#pragma unroll
      for (const uint32_t& pair : values.words) {
        largest_ = __hmax2_nan(largest_, __habs2(reinterpret_cast<const __nv_bfloat162&>(pair)));
      }
    }
  }

  __device__ __forceinline__ void finish(const OutCast& out) const {
    generated::raise_amax(out.scale, __hmax_nan(largest_.x, largest_.y));
  }

 private:
  static constexpr int kValues = 8;
  static constexpr int kPanelLanes = kPanelWidth / kValues;
  static constexpr int kRowLanes = stored_width(kHeadSize) / kValues;

  float factor_;
  __nv_bfloat162 largest_ = __float2bfloat162_rn(0);
};

}  // namespace stoker::kernels::hopper
