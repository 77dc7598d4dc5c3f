#pragma once

#include "kernels/generated/packs.cuh"
#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {

inline constexpr int kStripBytes = kStripRows * kWarpColumns;

// The dynamic shared memory that a block with an Fp8Writer needs.
inline int fp8_staging_bytes(const Fp8Output& out, int threads) {
  return out.transposed ? threads / kWarp * kStripBytes : 0;
}

// Writes a kernel's FP8 copies, and does nothing when there are none. Every thread calls put() for
// its packs and finish() at the end.
//
// For a transposed copy, a warp must hold 256 neighbouring columns, lane by lane, and call
// end_strip() after each strip of rows. It stages the strip in shared memory of its own.
class Fp8Writer {
 public:
  __device__ explicit Fp8Writer(const Fp8Output& out)
      : out_(out), inverse_scale_(out ? 1 / out.scale->scale : 0) {}

  // `at` is the pack's offset in the untransposed tensor.
  __device__ void put(int64_t row, int64_t at, const Floats& x) {
    if (!out_) return;
    const uint2 bytes = write_plain(at, x);
    if (out_.transposed) strip().put(row & (kStripRows - 1), {bytes.x, bytes.y});
  }

  // `col` is this thread's first column.
  __device__ void end_strip(int64_t first_row, int col) const {
    const Tensor& to = out_.transposed;
    if (to) strip().write(to.as<uint8_t>(), to.pitch(), first_row, to.cols, col, to.rows);
  }

  __device__ void finish() const {
    if (!out_) return;
    // Magnitudes order as their bits do, and a maximum does not depend on who comes first.
    const int bits = __float_as_int(block_max(amax_));
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(&out_.scale->amax), bits);
  }

 private:
  __device__ static generated::Strip<kWarp> strip() {
    return generated::Strip<kWarp>(threadIdx.x / kWarp);
  }

  template <DType kType>
  __device__ static uint2 eight_fp8(const Floats& x) {
    const auto pack = generated::Pack<kType, kPack>::of([&](int i) { return x[i]; });
    return {pack.words[0], pack.words[1]};
  }

  __device__ uint2 write_plain(int64_t at, const Floats& x) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) amax_ = fmaxf(amax_, fabsf(x[i]));
    const bool e4m3 = out_.plain.dtype == DType::e4m3 || out_.transposed.dtype == DType::e4m3;
    const Floats scaled = x * inverse_scale_;
    const uint2 bytes = e4m3 ? eight_fp8<DType::e4m3>(scaled) : eight_fp8<DType::e5m2>(scaled);
    if (out_.plain) *reinterpret_cast<uint2*>(out_.plain.as<uint8_t>() + at) = bytes;
    return bytes;
  }

  const Fp8Output& out_;
  float inverse_scale_;
  float amax_ = 0;
};

}  // namespace stoker::kernels
