#pragma once

#include "gpu/ops/op_case.h"

// Ops on random operands, for the tests and for the table of speeds.
namespace stoker {

using Copies = OpCase::Copies;

enum class NormStyle : uint8_t { layer, rms, gainless };

struct NormShape {
  int64_t rows, cols;
  NormStyle style;
  bool mix = false;
  Copies copies;
};
OpCase norm_case(const NormShape& shape);
// `bare`, as the final norm's: nothing is added to the gradient, its rows are scaled unless it is
// in FP8, and a gainless norm is given its result.
OpCase norm_backward_case(const NormShape& shape, bool bare = false);

OpCase mix_case(int64_t rows, int64_t cols);
OpCase mix_backward_case(int64_t rows, int64_t cols, const Copies& copies = {});
OpCase activation_case(ActivationKind kind, int64_t rows, int64_t cols, bool backward);
OpCase column_sum_case(int64_t rows, int64_t cols, DType dtype = DType::bf16);
OpCase quantize_case(int64_t rows, int64_t cols, const Copies& copies);

OpCase rotary_case(int64_t rows, const HeadLayout& heads, bool normalize);
OpCase rotary_backward_case(int64_t rows, const HeadLayout& heads, bool normalize,
                            const Copies& copies = {});

OpCase embed_case(int64_t rows, int64_t cols, int64_t vocab, int64_t positions, bool backward);
OpCase value_embed_case(int64_t rows, const HeadLayout& heads, int64_t vocab, bool backward);
OpCase gate_case(int64_t rows, int64_t cols, int64_t heads, int64_t channels, bool backward);

struct LossShape {
  int64_t rows, cols, vocab;
  float cap = 0;
  bool fp8 = false;
  float gradient_scale = 1.0F / 4096;
  float spread = 3;
  float center = 0;
};
OpCase cross_entropy_case(const LossShape& shape);

OpCase adamw_case(int64_t size, float step);
struct MuonShape {
  int64_t count, rows, cols;
  int32_t iterations = 5;
  bool with_weights = false;  // otherwise they start at zero, and end as the update itself
  OpCase::Fill gradient;      // by default random
};
OpCase muon_case(const MuonShape& shape);

}  // namespace stoker
