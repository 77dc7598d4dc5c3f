#include "core/kinds.h"
#include "kernels/portable/ops/odds_loss.h"
#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

constexpr int kWarps = kThreads / kWarp;

// A block takes a row for each lane, and its warps share those rows' sums.
__global__ void odds_loss_kernel(OddsLoss op) {
  __shared__ float parts[kWarps][kWarp];
  const int64_t row = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  float part = 0;
  if (row < op.odds.rows) {
#pragma unroll 8
    for (int64_t piece = threadIdx.y; piece < op.sums.rows; piece += kWarps) {
      part += op.sums.as<float>()[piece * op.sums.pitch() + row];
    }
  }
  parts[threadIdx.y][threadIdx.x] = part;
  __syncthreads();
  if (threadIdx.y > 0 || row >= op.odds.rows) return;

  float total = 0;
  for (const auto& of_warp : parts) total += of_warp[threadIdx.x];
  const int target = op.targets.as<int32_t>()[row];
  op.row_loss.as<float>()[row] = target < 0 ? 0 : logf(total) + kOddsShift;
  op.row_scales.as<float>()[row] = target < 0 ? 0 : op.gradient_scale / total;
  if (target < 0) return;
  const float squashed = op.cap > 0 ? op.target_scores.as<float>()[row] / op.cap : 0;
  op.odds.as<__nv_bfloat16>()[row * op.odds.cols + target] =
      __float2bfloat16((expf(-kOddsShift) - total) * (1 - squashed * squashed));
}

}  // namespace

void odds_loss(const OddsLoss& op, cudaStream_t stream) {
  odds_loss_kernel<<<ceil_div(op.odds.rows, kWarp), dim3(kWarp, kWarps), 0, stream>>>(op);
  check_launch("odds_loss");
}

}  // namespace stoker::kernels
