#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "core/arithmetic.h"
#include "kernels/portable/ops/sort.h"

namespace stoker::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void count_up_kernel(int32_t* numbers, int count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) numbers[index] = index;
}

}  // namespace

void sort_rows(Tensor index, int64_t limit, Tensor order, Tensor keys, Tensor workspace,
               cudaStream_t stream) {
  const int rows = index.size();
  auto* numbers = workspace.as<int32_t>();
  size_t scratch_bytes = sort_workspace_bytes(rows) - sort_array_bytes(rows);
  const int bits = limit > 1 ? std::bit_width(static_cast<uint64_t>(limit - 1)) : 32;
  count_up_kernel<<<ceil_div(rows, kThreads), kThreads, 0, stream>>>(numbers, rows);
  check(
      cub::DeviceRadixSort::SortPairs(workspace.as<char>() + sort_array_bytes(rows), scratch_bytes,
                                      index.as<const uint32_t>(), keys.as<uint32_t>(), numbers,
                                      order.as<int32_t>(), rows, 0, bits, stream),
      "sort");
}

}  // namespace stoker::kernels
