#pragma once

#include <vector>

#include "core/kinds.h"
#include "core/tensor.h"
#include "kernels/generated/arguments.h"
#include "kernels/module.h"
#include "kernels/needs/workspaces.h"

namespace stoker::kernels {

// out = a * b, accumulated in fp32.
struct Gemm {
  MatmulLayout layout = MatmulLayout::nt;
  // Both bf16, or both FP8 (a e4m3 or e5m2, b e4m3). FP8 products are nt, except that
  // hopper_weight_gradient takes one operand token-major: nn or tt.
  Tensor a, b;
  const Fp8Scale* a_scale = nullptr;
  const Fp8Scale* b_scale = nullptr;
  bool has_tiny_terms = false;  // see needs_wide_sums

  // Optional, and only for cuBLASLt: bf16 (1, n), and a matrix laid out as `out` is. Both are
  // added.
  Tensor bias, residual;

  Tensor out;               // bf16, or f32
  bool accumulate = false;  // out += the product

  bool deterministic = false;  // the same bits on every run
  Tensor workspace;
};

struct ProductShape {
  int64_t m = 0, n = 0, k = 0;
};

inline ProductShape shape_of(const Gemm& gemm) {
  const bool a_by_k = transposes_a(gemm.layout), b_by_k = !transposes_b(gemm.layout);
  return {a_by_k ? gemm.a.cols : gemm.a.rows, b_by_k ? gemm.b.cols : gemm.b.rows,
          a_by_k ? gemm.a.rows : gemm.a.cols};
}

// FP8 tensor cores keep about 14 bits of a sum, and drop the terms below that. Such products must
// move their partial sums to fp32 often, which costs about a tenth of the speed.
inline bool needs_wide_sums(const Gemm& gemm) {
  constexpr int64_t kLongestShortSum = 8192;
  return is_fp8(gemm.a.dtype) &&
         (gemm.has_tiny_terms || (gemm.out && gemm.out.dtype == DType::f32) ||
          shape_of(gemm).k > kLongestShortSum);
}

// A generated kernel around the main loop of sm90/gemm/fused_kernel.cuh, with what its epilogue
// reads and writes in place of Gemm::out.
struct Epilogue {
  struct Matrix {
    Tensor tensor;
    bool is_transposed = false;  // it moves a whole tile at a time, and not a box
  };

  const LoadedKernel* kernel = nullptr;
  Tensor second_b;
  std::vector<Matrix> matrices;
  BodyArguments body;
  int exchanged_sums = 0;  // for each row, among the tiles that it spans
};

// These exist only in builds that hold sm_90a code.
void hopper_gemm(const Gemm& gemm, const Epilogue& epilogue, cudaStream_t stream);
void hopper_weight_gradient(const Gemm& gemm, cudaStream_t stream);

}  // namespace stoker::kernels
