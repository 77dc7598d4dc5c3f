#include <algorithm>

#include "kernels/portable/ops/fp8_writer.cuh"
#include "kernels/portable/ops/quantize.h"

namespace stoker::kernels {
namespace {

constexpr int kQuantizeWarps = 4;
constexpr int kQuantizeThreads = kQuantizeWarps * kWarp;
constexpr int kRowsInFlight = 8;

struct QuantizeGroup {
  Quantize members[kLargestQuantizeGroup];
};

constexpr unsigned blocks_across(const Tensor& x) { return ceil_div(x.cols, kWarpColumns); }

constexpr unsigned blocks_for(const Tensor& x) {
  return blocks_across(x) * ceil_div(x.rows, kQuantizeWarps * kStripRows);
}

// A warp takes a strip of 32 rows by 256 columns. A block's four strips lie one below another, so
// together they fill 128-byte lines of the transposed copy. Bound by memory.
__device__ __forceinline__ void quantize_block(Tensor x, const Fp8Output& out, unsigned across) {
  const int col = blockIdx.x % across * kWarpColumns + threadIdx.x % kWarp * kPack;
  const int64_t strip = int64_t{blockIdx.x / across} * kQuantizeWarps + threadIdx.x / kWarp;
  const int64_t first_row = strip * kStripRows;
  const int64_t end_row = col < x.cols ? min(first_row + kStripRows, x.rows) : 0;
  Fp8Writer fp8(out);
  for (int64_t row = first_row; row < end_row; row += kRowsInFlight) {
    Pack packs[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      packs[r] = load_pack(x, (row + r) * x.cols + col, row + r < end_row);
      const int64_t later = row + r + kRowsInFlight;
      if (later < end_row) prefetch(x, later * x.cols + col);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (row + r < end_row) fp8.put(row + r, (row + r) * x.cols + col, widen(packs[r]));
    }
  }
  fp8.end_strip(first_row, col);
  fp8.finish();
}

__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_group_kernel(const __grid_constant__ QuantizeGroup group) {
  const Quantize member = group.members[blockIdx.y];
  if (blockIdx.x < blocks_for(member.x))
    quantize_block(member.x, member.fp8, blocks_across(member.x));
}

}  // namespace

void quantize_group(std::span<const Quantize> members, cudaStream_t stream) {
  QuantizeGroup group{};
  std::ranges::copy(members, group.members);
  dim3 grid(1, members.size());
  int staging = 0;
  for (const Quantize& member : members) {
    grid.x = std::max(grid.x, blocks_for(member.x));
    staging = std::max(staging, fp8_staging_bytes(member.fp8, kQuantizeThreads));
  }
  quantize_group_kernel<<<grid, kQuantizeThreads, staging, stream>>>(group);
  check_launch("quantize");
}

}  // namespace stoker::kernels
