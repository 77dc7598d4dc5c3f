#pragma once

#include "backend/cpu/context.h"
#include "graph/ops.h"

// One f32 kernel for each op. They are also the truth that GPU kernels are tested against.
namespace stoker::cpu {

// embeddings.cpp
void run(Context& cpu, const op::Embed& op);
void run(Context& cpu, const op::SortTokens& op);
void run(Context& cpu, const op::EmbedBackward& op);
void run(Context& cpu, const op::TableNormBackward& op);
void run(Context& cpu, const op::Gate& op);
void run(Context& cpu, const op::GateBackward& op);
void run(Context& cpu, const op::ValueEmbed& op);
void run(Context& cpu, const op::ValueEmbedBackward& op);

// norms.cpp
void run(Context& cpu, const op::Norm& op);
void run(Context& cpu, const op::NormBackward& op);
void run(Context& cpu, const op::Mix& op);
void run(Context& cpu, const op::MixBackward& op);
void run(Context& cpu, const op::MixNorm& op);
void run(Context& cpu, const op::MixNormBackward& op);
void run(Context& cpu, const op::MatmulNorm& op);
void run(Context& cpu, const op::MatmulNormBackward& op);

// matmul.cpp, with the ops that can be its epilogue
Matrix run(Context& cpu, const op::Matmul& op);  // gives the result, in scratch memory if need be
void run(Context& cpu, const op::Activation& op);
void run(Context& cpu, const op::ActivationBackward& op);
void run(Context& cpu, const op::Rotary& op);
void run(Context& cpu, const op::RotaryBackward& op);

// attention.cpp
void run(Context& cpu, const op::DocumentStarts& op);
void run(Context& cpu, const op::Attention& op);
void run(Context& cpu, const op::AttentionBackward& op);

// loss.cpp
void run(Context& cpu, const op::CrossEntropy& op);
void run(Context& cpu, const op::TargetScores& op);
void run(Context& cpu, const op::OddsLoss& op);
void run(Context& cpu, const op::ScaleRows& op);

// sums.cpp
void run(Context& cpu, const op::ColumnSum& op);
void run(Context& cpu, const op::Sum& op);
void run(Context& cpu, const op::Zero& op);
void run(Context& cpu, const op::Cast& op);

// fp8.cpp
void run(Context& cpu, const op::Quantize& op);
void run(Context& cpu, const op::QuantizeGroup& op);

// optimizers.cpp
void run(Context& cpu, const op::AdamW& op);
void run(Context& cpu, const op::Muon& op);

// ValueEmbed's arithmetic, for row r.
void add_value_embedding(const int32_t* tokens, Matrix table, Matrix gate, Matrix qkv, int64_t r);

// ColumnSum's arithmetic. It does nothing without a total.
void add_column_sums(Context& cpu, Matrix x, Value total);

// These two stages of a matmul do nothing when their operands are absent.
void turn_into_odds(Context& cpu, const op::SoftmaxOdds& odds, Matrix logits);
void take_head_dots(Context& cpu, const op::HeadDots& op, Matrix x);

// RotaryBackward's arithmetic, in place.
void rotate_back(Context& cpu, const op::HeadRotation& heads, Matrix qkv, Matrix d_qkv);

}  // namespace stoker::cpu
