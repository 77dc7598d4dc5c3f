#pragma once

#include <cstdint>

#include "core/kinds.h"
#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

// A gainless RMSNorm of a product's rows, or its gradient. The stage is present when `rstd` is.
struct RowNorm {
  bool backward = false;
  Tensor rstd;  // f32 (m, 1): written forward, read backward
  float epsilon = 0;
  Tensor x;                      // the norm's input: written forward if present, read backward
  bool x_is_normalized = false;  // backward, `x` is the norm's result instead
  Tensor d_x_so_far;             // backward: added to the result
};

// The sum a_scale * a + b_scale * b that comes just before a RowNorm. Forward, `a` is the product
// so far, and is written if present. Backward, the result is a's gradient.
struct RowMix {
  const float* a_scale = nullptr;
  const float* b_scale = nullptr;
  Tensor a, b;
  Tensor d_b_so_far, d_b;      // the first is optional
  float* d_a_scale = nullptr;  // these two are added to
  float* d_b_scale = nullptr;
};

// Value head h of row r += gate[r, h] * head h of table[tokens[r]]. The head is rounded to bf16
// first, so the result has the same bits as when a kernel of its own does this.
struct GatedLookUp {
  Tensor tokens;  // i32 (m, 1)
  Tensor table;   // bf16 (vocabulary, kv_heads * head_size)
  Tensor gate;    // f32 (m, kv_heads)
};

// With score = cap * tanh(x / cap), or x where the cap is 0, and r the row, an element x becomes
// d score / dx * exp(min(score - target_scores[r] - kOddsShift, kLargestLogOdds)). Columns from
// `vocab` on become zeros.
struct SoftmaxOdds {
  Tensor target_scores;  // f32 (m, 1)
  Tensor sums;           // f32 (ceil(n / kOddsPerSum), m), written: of the exponentials alone
  int64_t vocab = 0;
  float cap = 0;
};

// dots[h, r] = the dot product of head h in row r of `with` and of the result, once it is rounded.
struct HeadDots {
  Tensor with;  // bf16 (m, n)
  Tensor dots;  // f32 (heads, m), written
};

// out = epilogue(a * b), accumulated in fp32. The epilogue's stages run in the order of their
// fields, and a stage whose operand is absent is skipped.
struct Gemm {
  MatmulLayout layout = MatmulLayout::nt;
  // Both bf16, or both FP8 (a e4m3 or e5m2, b e4m3). FP8 products are nt, except that
  // hopper_gemm takes weight gradients (f32 `out`) with one operand left token-major: nn or tt.
  Tensor a, b;
  const Fp8Scale* a_scale = nullptr;
  const Fp8Scale* b_scale = nullptr;
  bool has_tiny_terms = false;  // see needs_wide_sums

  Tensor bias;  // f32 (1, n)

  // Forward: stores the input in `preactivation` if that is present, then applies the activation.
  // SwiGLU halves the width.
  // Backward (`saved` is present): multiplies by the derivative. `saved` is the bf16
  // preactivation, except for ReLU squared, where it is the activation's own result, in bf16 or
  // e4m3. SwiGLU doubles the width.
  ActivationKind activation = ActivationKind::none;
  Tensor preactivation;
  Tensor saved;
  const Fp8Scale* saved_scale = nullptr;

  // Rotates each query and key head of a packed row: channels (j, j + head_size / 2) = (a, b)
  // become (a cos - b sin, b cos + a sin). With `head_rstd`, each is then RMS-normalised.
  // Angles must be proportional to the position, and below pi at position 1.
  Tensor rotary_table;  // f32 (length, head_size): a position's cosines, then its sines
  HeadLayout heads;
  Tensor head_rstd;  // f32 (m, heads + kv_heads), written
  float head_norm_epsilon = 0;

  GatedLookUp value_embedding;  // only with a rotation

  // bf16, added; may be the same memory as `out`. Before a norm's gradient it is narrow, and is
  // added to the first columns.
  Tensor residual;

  RowMix mix;
  RowNorm norm;

  SoftmaxOdds odds;  // only as the sole stage

  // bf16, or f32 with `accumulate` (out += result). May be absent when `fp8` is wanted alone.
  Tensor out;
  bool accumulate = false;
  Fp8Output fp8;

  // f32 (1, n): each column of the result, before it is rounded, is added to it atomically.
  Tensor column_sums;
  HeadDots head_dots;

  bool deterministic = false;  // the same bits on every run
  Tensor workspace;
};

inline constexpr int64_t kGemmWorkspaceBytes = int64_t{32} << 20;

struct ProductShape {
  int64_t m = 0, n = 0, k = 0;
};

inline ProductShape shape_of(const Gemm& gemm) {
  const bool a_by_k = gemm.layout == MatmulLayout::tn || gemm.layout == MatmulLayout::tt;
  const bool b_by_k = gemm.layout == MatmulLayout::tn || gemm.layout == MatmulLayout::nn;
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

// Whether our Hopper kernels compute this product. It looks only at shapes, dtypes and which
// operands are present, so it needs no GPU. Both exist only in builds that hold sm_90a code.
bool hopper_gemm_supports(const Gemm& gemm);
void hopper_gemm(const Gemm& gemm, cudaStream_t stream);

}  // namespace stoker::kernels
