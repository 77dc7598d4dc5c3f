#include <algorithm>

#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

constexpr int kPartialColumns = 8;  // one 32-byte sector
constexpr int kPartialThreads = 512;

struct PartialsList {
  Partials totals[kMostTotals];
};

// A block takes eight columns of one total. Bound by latency, so it spreads them widely.
__global__ void __launch_bounds__(kPartialThreads)
    add_partials_kernel(const __grid_constant__ PartialsList list) {
  constexpr int kRows = kPartialThreads / kPartialColumns;
  __shared__ float sums[kPartialColumns][kRows + 1];
  const auto& [parts, count, total] = list.totals[blockIdx.y];
  const int64_t cols = total.size();
  const int first = blockIdx.x * kPartialColumns;
  if (first >= cols) return;

  const int col = threadIdx.x % kPartialColumns;
  float value = 0;
  if (first + col < cols) {
#pragma unroll 8
    for (int row = threadIdx.x / kPartialColumns; row < count; row += kRows) {
      value += parts[row * cols + first + col];
    }
  }
  sums[col][threadIdx.x / kPartialColumns] = value;
  __syncthreads();

  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (warp >= kPartialColumns || first + warp >= cols) return;
  value = lane_sum(sums[warp][lane] + sums[warp][lane + kWarp]);
  if (lane == 0) total.as<float>()[first + warp] += value;
}

__global__ void sum_kernel(Tensor x, bool squares, float* partials) {
  float total = 0;
#pragma unroll 8
  for (int64_t at = thread_index(); at < x.size(); at += gridDim.x * kThreads) {
    const float value = x.as<float>()[at];
    total += squares ? value * value : value;
  }
  total = block_sum(total);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

bool overlap(const Tensor& a, const Tensor& b) {
  return a.as<float>() < b.as<float>() + b.size() && b.as<float>() < a.as<float>() + a.size();
}

}  // namespace

void add_partials(std::span<const Partials> all, cudaStream_t stream) {
  if (all.empty()) return;
  // Two sums that go to the same weights would race.
  for (size_t count = 1; count < all.size(); ++count) {
    const auto meets = [&](const Partials& other) {
      return overlap(other.total, all[count].total);
    };
    if (std::ranges::none_of(all.first(count), meets)) continue;
    add_partials(all.first(count), stream);
    return add_partials(all.subspan(count), stream);
  }
  PartialsList list{};
  std::ranges::copy(all, list.totals);
  int64_t widest = 0;
  for (const Partials& partials : all) widest = std::max(widest, partials.total.size());
  const dim3 grid(ceil_div(widest, kPartialColumns), all.size());
  add_partials_kernel<<<grid, kPartialThreads, 0, stream>>>(list);
  check_launch("add_partials");
}

void sum(Tensor x, bool squares, Tensor total, Tensor workspace, cudaStream_t stream) {
  const int64_t blocks = std::clamp<int64_t>(blocks_for_packs(x.size()), 1, kMostPartials / 2);
  sum_kernel<<<blocks, kThreads, 0, stream>>>(x, squares, workspace.as<float>());
  const Partials partials{workspace.as<float>(), static_cast<int>(blocks), total};
  add_partials({&partials, 1}, stream);
}

}  // namespace stoker::kernels
