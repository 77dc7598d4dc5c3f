#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

// The block of a run's first carried part adds all of them, in order. The others leave at once.
__global__ void __launch_bounds__(kThreads)
    add_carried_kernel(const float* carried, const int32_t* keys, int chunks, Tensor table) {
  const int first = blockIdx.x + 1;
  const int key = keys[first];
  if (key < 0 || keys[first - 1] == key) return;
  int end = first;
  for (int found = kThreads; found == kThreads; end += found) {
    const int chunk = end + threadIdx.y * kWarp + threadIdx.x;
    found = __syncthreads_count(chunk < chunks && keys[chunk] == key);
  }

  const auto column = [&](int i) { return blockIdx.y * kWarpColumns + i * kWarp + threadIdx.x; };
  Floats total;
#pragma unroll 4
  for (int chunk = first + threadIdx.y; chunk < end; chunk += kThreads / kWarp) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      total[i] += carried[chunk * table.cols + min(int64_t{column(i)}, table.cols - 1)];
    }
  }
  total = sum_down_block(total);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (threadIdx.y > 0 || column(i) >= table.cols) break;
    const int64_t at = key * table.pitch() + column(i);
    if (table.dtype == DType::f32) {
      atomicAdd(table.as<float>() + at, total[i]);
    } else {
      __nv_bfloat16& sum = table.as<__nv_bfloat16>()[at];
      sum = __bfloat162float(sum) + total[i];
    }
  }
}

}  // namespace

void add_carried(const float* carried, const int32_t* keys, int chunks, Tensor table,
                 cudaStream_t stream) {
  if (chunks < 2) return;
  const dim3 grid(chunks - 1, ceil_div(table.cols, kWarpColumns));
  add_carried_kernel<<<grid, dim3(kWarp, kThreads / kWarp), 0, stream>>>(carried, keys, chunks,
                                                                         table);
  check_launch("add_carried");
}

}  // namespace stoker::kernels
