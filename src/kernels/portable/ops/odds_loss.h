#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"

// The small kernels around a matmul that writes softmax odds. graph/ops.h defines each.
namespace stoker::kernels {

void target_scores(Tensor x, Tensor weight, Tensor targets, float cap, Tensor scores,
                   cudaStream_t stream);

struct OddsLoss {
  Tensor odds, sums, target_scores, targets, row_loss, row_scales;
  float cap = 0;
  float gradient_scale = 0;
};
void odds_loss(const OddsLoss& op, cudaStream_t stream);

void scale_rows(Tensor x, Tensor scales, Tensor out, cudaStream_t stream);

}  // namespace stoker::kernels
