#pragma once

#include "kernels/portable/ops/elementwise.h"

namespace stoker::kernels {

// The widest rows for which a norm can also do a mix, or write a transposed FP8 copy.
inline constexpr int64_t kWidestMixedNorm = 4096;
inline constexpr int64_t kWidestTransposingNorm = 2048;

struct Norm {
  Tensor x, gain, bias, out, mean, rstd;
  float epsilon = 0;
  Fp8Output fp8;
};
void norm(const Norm& op, cudaStream_t stream);
void mix_norm(const Mix& mix, const Norm& norm, cudaStream_t stream);

struct NormBackward {
  Tensor d_out, x, gain, mean, rstd;
  bool x_is_normalized = false;
  Tensor d_x_so_far, d_x, d_gain, d_bias;
  Fp8Output fp8;
  Tensor d_x_column_sums;
  Tensor d_out_scales;  // not with a mix
};
void norm_backward(const NormBackward& op, Tensor workspace, cudaStream_t stream);
// Makes the norm's input again from the mix's, so it never reads norm.x.
void mix_norm_backward(const NormBackward& norm, const MixBackward& mix, Tensor workspace,
                       cudaStream_t stream);
int64_t norm_backward_workspace_bytes(int64_t rows, int64_t cols);

}  // namespace stoker::kernels
