#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

struct CrossEntropy {
  Tensor logits, targets, row_loss;
  int64_t vocab = 0;
  float cap = 0;
  float gradient_scale = 0;
  Fp8Output fp8;  // e5m2, and no transposed copy
};
void cross_entropy(const CrossEntropy& op, cudaStream_t stream);

}  // namespace stoker::kernels
