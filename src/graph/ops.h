#pragma once

#include <cstddef>
#include <variant>

#include "core/kinds.h"
#include "graph/value.h"

// Every op, as plain data. Activations are (tokens, channels) in the compute type: bf16 on a GPU,
// f32 on the CPU. Gains, biases, scalars, row statistics and parameter gradients are f32, and
// parameter gradients are always added to. An operand marked "optional" may be absent, and so may
// a result that has an FP8 copy.
namespace stoker::op {

// out[r] = table[tokens[r]] + positions[r % positions.rows]
struct Embed {
  static constexpr const char* kName = "embed";
  Value tokens;  // i32 (tokens, 1)
  Value table;
  Value positions;  // optional
  Value out;
  Operands operands() { return {{&tokens, &table, &positions}, {&out}, {}}; }
};

// order = the row numbers, stably sorted by token. With it, table gradients need no atomics.
struct SortTokens {
  static constexpr const char* kName = "sort_tokens";
  Value tokens, order;
  int64_t vocab = 0;
  Operands operands() { return {{&tokens}, {&order}, {}}; }
};

struct EmbedBackward {
  static constexpr const char* kName = "embed_backward";
  Value tokens, order, d_out;
  Value d_table, d_positions;
  Operands operands() { return {{&tokens, &order, &d_out}, {}, {&d_table, &d_positions}}; }
};

// d_table += the gradient of a gainless RMSNorm of the table's rows
struct TableNormBackward {
  static constexpr const char* kName = "table_norm_backward";
  Value d_out;  // f32
  Value table, d_table;
  float epsilon = 0;
  Operands operands() { return {{&d_out, &table}, {}, {&d_table}}; }
};

// out = (x - mean) * rstd * gain + bias, along each row. Without `mean` it is RMSNorm.
struct Norm {
  static constexpr const char* kName = "norm";
  Value x;
  Value gain, bias;  // optional
  Value out;
  Value mean, rstd;  // (tokens, 1), written
  float epsilon = 0;
  Fp8Values fp8;
  Operands operands() { return Operands{{&x, &gain, &bias}, {&out, &mean, &rstd}, {}}.with(fp8); }
};

// d_x = the norm's gradient + d_x_so_far
struct NormBackward {
  static constexpr const char* kName = "norm_backward";
  Value d_out, x, gain, mean, rstd;
  bool x_is_normalized = false;  // `x` is a gainless RMSNorm's result, so its input is not kept
  Value d_x_so_far;              // optional
  Value d_x, d_gain, d_bias;
  Fp8Values fp8;          // of d_x
  Value d_x_column_sums;  // optional: a ColumnSum of d_x
  Value d_out_scales;     // optional: ScaleRows comes first
  Operands operands() {
    return Operands{{&d_out, &x, &gain, &mean, &rstd, &d_x_so_far, &d_out_scales},
                    {&d_x},
                    {&d_gain, &d_bias, &d_x_column_sums}}
        .with(fp8);
  }
};

// out = a_scale * a + b_scale * b. Without scales it is a sum, and without `b` too a copy.
struct Mix {
  static constexpr const char* kName = "mix";
  Value a, b;
  Value a_scale, b_scale;  // (1, 1), both or neither
  Value out;
  Operands operands() { return {{&a, &b, &a_scale, &b_scale}, {&out}, {}}; }
};

// d_a = a_scale * d_out, and d_b = b_scale * d_out + d_b_so_far
struct MixBackward {
  static constexpr const char* kName = "mix_backward";
  Value d_out, a, b, a_scale, b_scale;
  Value d_b_so_far;  // optional
  Value d_a, d_b, d_a_scale, d_b_scale;
  Fp8Values fp8;  // of d_a
  Operands operands() {
    return Operands{
        {&d_out, &a, &b, &a_scale, &b_scale, &d_b_so_far}, {&d_a, &d_b}, {&d_a_scale, &d_b_scale}}
        .with(fp8);
  }
};

// The norm of a scaled mix. mix.out and norm.x are absent when nothing else reads them.
struct MixNorm {
  static constexpr const char* kName = "mix+norm";
  Mix mix;
  Norm norm;
  Operands operands() { return mix.operands().with(norm.operands()); }
};

// Its gradient. norm.d_x and mix.d_out, which would be one tensor, are absent.
struct MixNormBackward {
  static constexpr const char* kName = "mix+norm_backward";
  NormBackward norm;
  MixBackward mix;
  Operands operands() { return norm.operands().with(mix.operands()); }
};

struct Activation {
  static constexpr const char* kName = "activation";
  ActivationKind kind = ActivationKind::none;
  Value x, out;
  Operands operands() { return {{&x}, {&out}, {}}; }
};

struct ActivationBackward {
  static constexpr const char* kName = "activation_backward";
  ActivationKind kind = ActivationKind::none;
  Value d_out;
  Value saved;  // the input; for ReLU squared the result, whose square root is all that is needed
  Value d_x;
  Operands operands() { return {{&d_out, &saved}, {&d_x}, {}}; }
};

// What Rotary does to each query and key head: channels (j, j + head_size / 2) = (a, b) become
// (a cos - b sin, b cos + a sin), and with `rstd` the head is then RMS-normalised.
struct HeadRotation {
  Value table;  // f32 (length, head_size): a position's cosines, then its sines
  HeadLayout heads;
  Value rstd;  // optional (tokens, heads + kv_heads)
  float epsilon = 0;
};

struct Rotary {
  static constexpr const char* kName = "rotary";
  Value qkv;
  HeadRotation rotation;
  Operands operands() { return {{&rotation.table}, {&rotation.rstd}, {&qkv}}; }
};

struct RotaryBackward {
  static constexpr const char* kName = "rotary_backward";
  Value d_qkv;
  Value qkv;  // the forward result; present only with rotation.rstd
  HeadRotation rotation;
  Fp8Values fp8;  // of all of d_qkv, which is then only read
  Operands operands() {
    Operands all{{&qkv, &rotation.table, &rotation.rstd}, {}, {}};
    (fp8 ? all.reads : all.updates).push_back(&d_qkv);
    return all.with(fp8);
  }
};

// What ValueEmbed adds to the value heads, which are the last table.cols columns.
struct GatedLookUp {
  Value tokens, table, gate;
};

// Turns logits into their odds (core/kinds.h) times the cap's derivative, and padding into zeros.
struct SoftmaxOdds {
  Value target_scores;
  Value sums;  // f32 (ceil(cols / kOddsPerSum), tokens), written: of the odds alone
  int64_t vocab = 0;
  float cap = 0;
};

// dots[h, r] = the dot product of head h in row r of a result and of `with`
struct HeadDots {
  Value with;
  Value dots;  // f32 (heads, tokens), written
};

// out = epilogue(a * b). The epilogue's stages run in the order of their fields, and a stage whose
// operand is absent is skipped. The model asks only for a bias; passes add the rest.
struct Matmul {
  static constexpr const char* kName = "matmul";
  MatmulLayout layout = MatmulLayout::nt;
  Value a, b;
  Value a_scale, b_scale;  // of FP8 operands
  // Many tiny terms meet a large one, and FP8 tensor cores' short accumulator would drop them.
  bool has_tiny_terms = false;

  Value bias;
  ActivationKind activation = ActivationKind::none;
  Value preactivation;       // optional: the activation's input, written
  Value saved, saved_scale;  // present: the stage is ActivationBackward, and `saved` may be FP8
  HeadRotation rotation;
  GatedLookUp value_embedding;
  Value residual;  // a narrower one is added to the first columns
  SoftmaxOdds odds;

  Value out;
  bool accumulate = false;  // out is f32, and is added to
  Fp8Values fp8;
  Value column_sums;  // optional: a ColumnSum of the result
  HeadDots head_dots;

  bool transposes_a() const { return stoker::transposes_a(layout); }
  bool transposes_b() const { return stoker::transposes_b(layout); }
  int64_t m() const { return transposes_a() ? a.cols : a.rows; }
  int64_t k() const { return transposes_a() ? a.rows : a.cols; }
  int64_t n() const { return transposes_b() ? b.rows : b.cols; }

  Operands operands() {
    Operands all{{&a, &b, &a_scale, &b_scale, &bias, &saved, &saved_scale, &rotation.table,
                  &value_embedding.tokens, &value_embedding.table, &value_embedding.gate, &residual,
                  &odds.target_scores, &head_dots.with},
                 {&preactivation, &rotation.rstd, &odds.sums, &head_dots.dots},
                 {&column_sums}};
    (accumulate ? all.updates : all.writes).push_back(&out);
    return all.with(fp8);
  }
};

// A matmul, the scaled mix of its result if mix.a_scale is present, and the norm of that. mix.a and
// norm.x are absent, and so are matmul.out and mix.out when nothing else reads them.
struct MatmulNorm {
  static constexpr const char* kName = "matmul+norm";
  Matmul matmul;
  Mix mix;
  Norm norm;
  Operands operands() { return matmul.operands().with(mix.operands()).with(norm.operands()); }
};

// The same three backward, with the mix again optional. What passes between them is absent.
struct MatmulNormBackward {
  static constexpr const char* kName = "matmul+norm_backward";
  Matmul matmul;
  NormBackward norm;
  MixBackward mix;
  Value result() const { return mix.a_scale ? mix.d_a : norm.d_x; }
  Fp8Values result_fp8() const { return mix.a_scale ? mix.fp8 : norm.fp8; }
  Operands operands() { return matmul.operands().with(norm.operands()).with(mix.operands()); }
};

// total[c] += the sum of column c: a bias's gradient. A narrower total takes the first columns.
struct ColumnSum {
  static constexpr const char* kName = "column_sum";
  Value x, total;
  Value x_scale;  // when x is FP8
  Operands operands() { return {{&x, &x_scale}, {}, {&total}}; }
};

// out = 2 * sigmoid(x[:, :weight.cols] * weight^T), with `weight` and `out` in f32
struct Gate {
  static constexpr const char* kName = "gate";
  Value x, weight, out;
  Operands operands() { return {{&x, &weight}, {&out}, {}}; }
};

struct GateBackward {
  static constexpr const char* kName = "gate_backward";
  Value d_out, out, x, weight;
  Value d_x;  // its first weight.cols columns are added to
  Value d_weight;
  Operands operands() { return {{&d_out, &out, &x, &weight}, {}, {&d_x, &d_weight}}; }
};

// Value head h of row r += gate[r, h] * head h of table[tokens[r]]
struct ValueEmbed {
  static constexpr const char* kName = "value_embed";
  Value qkv, tokens, table, gate;
  HeadLayout heads;
  Operands operands() { return {{&tokens, &table, &gate}, {}, {&qkv}}; }
};

struct ValueEmbedBackward {
  static constexpr const char* kName = "value_embed_backward";
  Value d_qkv, tokens, order, table, gate;
  HeadLayout heads;
  Value d_gate, d_table;
  Operands operands() { return {{&d_qkv, &tokens, &order, &table, &gate}, {&d_gate}, {&d_table}}; }
};

// starts[r] = the position of the latest `separator` token at or before row r, or else 0
struct DocumentStarts {
  static constexpr const char* kName = "document_starts";
  Value tokens, starts;
  int64_t length = 0;
  int64_t separator = 0;
  Operands operands() { return {{&tokens}, {&starts}, {}}; }
};

// Causal attention with scores scaled by 1 / sqrt(head_size).
struct Attention {
  static constexpr const char* kName = "attention";
  Value qkv;
  HeadLayout heads;
  int64_t window = 0;     // query i sees keys i - window ... i
  Value document_starts;  // optional
  Value out;
  Value log_sum_exp;  // (sequences * heads, length)
  // Optional, for sampling on the CPU: a row of keys and values for each position so far. `qkv` is
  // one sequence, which continues those and is appended as the last rows.
  Value cache;
  Operands operands() { return {{&qkv, &document_starts}, {&out, &log_sum_exp}, {&cache}}; }
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  Attention forward;
  Value d_out, d_qkv;
  Value out_dots;         // optional: the HeadDots of d_out and forward.out
  HeadRotation rotation;  // optional: RotaryBackward follows
  Fp8Values fp8;          // only with a rotation; d_qkv is then absent, or holds only value heads
  Operands operands() {
    return Operands{{&forward.qkv, &forward.document_starts, &forward.out, &forward.log_sum_exp,
                     &d_out, &out_dots, &rotation.table, &rotation.rstd},
                    {&d_qkv},
                    {}}
        .with(fp8);
  }
};

// row_loss[r] = -log softmax(cap * tanh(logits[r, :vocab] / cap))[targets[r]]. A negative target
// gives no loss and no gradient. With a gradient_scale, `logits` becomes the gradient of
// gradient_scale * sum(row_loss), zero in the padding; with `fp8`, that goes there instead.
struct CrossEntropy {
  static constexpr const char* kName = "cross_entropy";
  Value logits, targets, row_loss;
  int64_t vocab = 0;
  float cap = 0;  // 0: none
  float gradient_scale = 0;
  Fp8Values fp8;
  Operands operands() {
    Operands all{{&targets}, {&row_loss}, {}};
    (gradient_scale != 0 && !fp8 ? all.updates : all.reads).push_back(&logits);
    return all.with(fp8);
  }
};

// scores[r] = the capped logit x[r] * weight[targets[r]], or 0 for a negative target
struct TargetScores {
  static constexpr const char* kName = "target_scores";
  Value x, weight, targets, scores;
  float cap = 0;
  Operands operands() { return {{&x, &weight, &targets}, {&scores}, {}}; }
};

// CrossEntropy from a SoftmaxOdds. It changes only each row's target in `odds`, after which the
// logits' gradient is row_scales[r] * odds[r].
struct OddsLoss {
  static constexpr const char* kName = "odds_loss";
  Value odds, sums, target_scores, targets;
  Value row_loss, row_scales;
  float cap = 0;
  float gradient_scale = 0;
  Operands operands() {
    return {{&sums, &target_scores, &targets}, {&row_loss, &row_scales}, {&odds}};
  }
};

// out[r] = scales[r] * x[r]
struct ScaleRows {
  static constexpr const char* kName = "scale_rows";
  Value x, scales, out;
  Operands operands() { return {{&x, &scales}, {&out}, {}}; }
};

// The head's matmul and its loss. No backend sees it: chunk_loss expands it into Matmul and
// CrossEntropy on a few rows at a time, so that all the logits never exist.
struct HeadLoss {
  static constexpr const char* kName = "head_loss";
  Value x, weight;
  CrossEntropy loss;    // without logits
  Value d_x, d_weight;  // present when training
  Operands operands() { return Operands{{&x, &weight}, {&d_x}, {&d_weight}}.with(loss.operands()); }
};

struct Quantize {
  static constexpr const char* kName = "quantize";
  Value x;
  Fp8Values fp8;
  Operands operands() { return Operands{{&x}, {}, {}}.with(fp8); }
};

// Several at once, for matrices that are each too small to fill a card.
struct QuantizeGroup {
  static constexpr const char* kName = "quantize";
  static constexpr size_t kMostMembers = 32;
  std::vector<Quantize> members;
  Operands operands() {
    Operands all;
    for (Quantize& member : members) all.with(member.operands());
    return all;
  }
};

// total += the sum of f32 x, or of its squares. The order of additions is fixed.
struct Sum {
  static constexpr const char* kName = "sum";
  Value x, total;
  bool squares = false;
  Operands operands() { return {{&x}, {}, {&total}}; }
};

struct Zero {
  static constexpr const char* kName = "zero";
  Value out;
  Operands operands() { return {{}, {&out}, {}}; }
};

// out = f32 x, rounded to the compute type
struct Cast {
  static constexpr const char* kName = "cast";
  Value x, out;
  Operands operands() { return {{&x}, {&out}, {}}; }
};

// The same stretch of each of the three parameter regions.
struct ParameterSlice {
  Value master, gradient;
  Value weights;  // absent on the CPU
  Operands operands() { return {{&gradient}, {&weights}, {&master}}; }
};

// A flat slice, whose offset and size are multiples of 8.
struct AdamW {
  static constexpr const char* kName = "adamw";
  ParameterSlice slice;
  Value first_moment, second_moment;
  Value settings;  // an UpdateSettings
  AdamWRule rule;
  Operands operands() {
    return Operands{{&settings}, {}, {&first_moment, &second_moment}}.with(slice.operands());
  }
};

// Up to kMostMatrices matrices of one shape. docs/models.md has the mathematics.
struct Muon {
  static constexpr const char* kName = "muon";
  static constexpr size_t kMostMatrices = 64;
  struct Matrix {
    ParameterSlice slice;
    Value momentum;
    Value variance;  // one for each row when rows >= cols, else for each column
  };
  std::vector<Matrix> matrices;
  Value settings;
  MuonRule rule;
  Operands operands() {
    Operands all{{&settings}, {}, {}};
    for (Matrix& matrix : matrices) {
      all.with(matrix.slice.operands()).with({{}, {}, {&matrix.momentum, &matrix.variance}});
    }
    return all;
  }
};

}  // namespace stoker::op

namespace stoker {

using Op =
    std::variant<op::Embed, op::SortTokens, op::EmbedBackward, op::TableNormBackward, op::Norm,
                 op::NormBackward, op::Mix, op::MixBackward, op::MixNorm, op::MixNormBackward,
                 op::Activation, op::ActivationBackward, op::Rotary, op::RotaryBackward, op::Matmul,
                 op::MatmulNorm, op::MatmulNormBackward, op::ColumnSum, op::Gate, op::GateBackward,
                 op::ValueEmbed, op::ValueEmbedBackward, op::DocumentStarts, op::Attention,
                 op::AttentionBackward, op::CrossEntropy, op::TargetScores, op::OddsLoss,
                 op::ScaleRows, op::HeadLoss, op::Quantize, op::QuantizeGroup, op::Sum, op::Zero,
                 op::Cast, op::AdamW, op::Muon>;

const char* name_of(const Op& op);

// The matmul that the op is or begins with, or null.
const op::Matmul* matmul_in(const Op& op);

// The operands that are present.
Operands operands_of(Op& op);

}  // namespace stoker
