#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

// op::OddsLoss defines it.
struct OddsLoss {
  Tensor odds, sums, target_scores, targets, row_loss, row_scales;
  float cap = 0;
  float gradient_scale = 0;
};
void odds_loss(const OddsLoss& op, cudaStream_t stream);

}  // namespace stoker::kernels
