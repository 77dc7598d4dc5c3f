#include "core/kinds.h"
#include "kernels/portable/ops/odds_loss.h"
#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

constexpr int kWarps = kThreads / kWarp;

// A warp takes a row. Its tanh is the matmul's, so that both find the same score.
__global__ void target_scores_kernel(Tensor x, Tensor weight, Tensor targets, float cap,
                                     Tensor scores) {
  const int64_t row = thread_index() / kWarp;
  if (row >= x.rows) return;
  const int64_t target = targets.as<int32_t>()[row];
  float part = 0;
#pragma unroll 2
  for (int col = threadIdx.x % kWarp * kPack; col < x.cols; col += kWarpColumns) {
    part += dot(load(x, row * x.cols + col),
                widen(load_pack(weight, target * x.cols + col, target >= 0)));
  }
  const float logit = lane_sum(part);
  if (threadIdx.x % kWarp > 0) return;
  scores.as<float>()[row] = cap > 0 ? cap * ptx::fast_tanh(logit * (1 / cap)) : logit;
}

// A block takes a row for each lane, and its warps share those rows' sums.
__global__ void odds_loss_kernel(OddsLoss op) {
  __shared__ float parts[kWarps][kWarp];
  const int64_t row = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  float part = 0;
  if (row < op.odds.rows) {
#pragma unroll 8
    for (int64_t piece = threadIdx.y; piece < op.sums.rows; piece += kWarps) {
      part += op.sums.as<float>()[piece * op.sums.cols + row];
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

__global__ void scale_rows_kernel(Tensor x, Tensor scales, Tensor out) {
  const int64_t at = pack_start();
  if (at < x.size()) store(out, at, load(x, at) * scales.as<float>()[at / x.cols]);
}

}  // namespace

void target_scores(Tensor x, Tensor weight, Tensor targets, float cap, Tensor scores,
                   cudaStream_t stream) {
  target_scores_kernel<<<ceil_div(x.rows, kWarps), kThreads, 0, stream>>>(x, weight, targets, cap,
                                                                          scores);
  check_launch("target_scores");
}

void odds_loss(const OddsLoss& op, cudaStream_t stream) {
  odds_loss_kernel<<<ceil_div(op.odds.rows, kWarp), dim3(kWarp, kWarps), 0, stream>>>(op);
  check_launch("odds_loss");
}

void scale_rows(Tensor x, Tensor scales, Tensor out, cudaStream_t stream) {
  scale_rows_kernel<<<blocks_for_packs(x.size()), kThreads, 0, stream>>>(x, scales, out);
  check_launch("scale_rows");
}

}  // namespace stoker::kernels
