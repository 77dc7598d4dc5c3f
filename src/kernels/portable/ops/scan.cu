// A thread walks along one column of one sequence, with several loads in flight. Bound by latency
// when there are few columns.

#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

constexpr int kAhead = 16;

__global__ void scan_kernel(Tensor x, Tensor out, int length, bool takes_max, bool backwards) {
  const int64_t sequence = thread_index() / x.cols, column = thread_index() % x.cols;
  if (sequence * length >= x.rows) return;
  const auto row = [&](int step) {
    return sequence * length + (backwards ? length - 1 - step : step);
  };
  float so_far = takes_max ? -INFINITY : 0;
  for (int first = 0; first < length; first += kAhead) {
    float values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int64_t at = row(min(first + i, length - 1)) * x.pitch() + column;
      values[i] =
          x.dtype == DType::f32 ? x.as<float>()[at] : __bfloat162float(x.as<__nv_bfloat16>()[at]);
    }
#pragma unroll
    for (int i = 0; i < kAhead && first + i < length; ++i) {
      so_far = takes_max ? fmaxf(so_far, values[i]) : so_far + values[i];
      const int64_t at = row(first + i) * out.pitch() + column;
      if (out.dtype == DType::f32) {
        out.as<float>()[at] = so_far;
      } else {
        out.as<__nv_bfloat16>()[at] = __float2bfloat16(so_far);
      }
    }
  }
}

}  // namespace

void scan(Tensor x, Tensor out, int64_t length, bool takes_max, bool backwards,
          cudaStream_t stream) {
  constexpr int kScanThreads = 64;
  const int64_t blocks = ceil_div(x.size() / length, kScanThreads);
  scan_kernel<<<blocks, kScanThreads, 0, stream>>>(x, out, length, takes_max, backwards);
  check_launch("scan");
}

}  // namespace stoker::kernels
