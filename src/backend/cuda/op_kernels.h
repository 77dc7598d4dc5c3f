#pragma once

#include "graph/memory_plan.h"
#include "kernels/launch.h"

namespace stoker::kernels {
class Cublas;
}

// Binds each op other than the matmul and attention to its kernel.
namespace stoker::cuda {

struct LaunchContext {
  const Bindings& at;
  Tensor workspace;  // at least op_workspace_bytes(), contents arbitrary
  cudaStream_t stream;
  kernels::Cublas& cublas;
};

void launch(const op::Embed& op, const LaunchContext& context);
void launch(const op::SortTokens& op, const LaunchContext& context);
void launch(const op::EmbedBackward& op, const LaunchContext& context);
void launch(const op::TableNormBackward& op, const LaunchContext& context);
void launch(const op::Norm& op, const LaunchContext& context);
void launch(const op::NormBackward& op, const LaunchContext& context);
void launch(const op::Mix& op, const LaunchContext& context);
void launch(const op::MixBackward& op, const LaunchContext& context);
void launch(const op::MixNorm& op, const LaunchContext& context);
void launch(const op::MixNormBackward& op, const LaunchContext& context);
void launch(const op::Activation& op, const LaunchContext& context);
void launch(const op::ActivationBackward& op, const LaunchContext& context);
void launch(const op::Rotary& op, const LaunchContext& context);
void launch(const op::RotaryBackward& op, const LaunchContext& context);
void launch(const op::ColumnSum& op, const LaunchContext& context);
void launch(const op::Gate& op, const LaunchContext& context);
void launch(const op::GateBackward& op, const LaunchContext& context);
void launch(const op::ValueEmbed& op, const LaunchContext& context);
void launch(const op::ValueEmbedBackward& op, const LaunchContext& context);
void launch(const op::DocumentStarts& op, const LaunchContext& context);
void launch(const op::CrossEntropy& op, const LaunchContext& context);
void launch(const op::TargetScores& op, const LaunchContext& context);
void launch(const op::OddsLoss& op, const LaunchContext& context);
void launch(const op::ScaleRows& op, const LaunchContext& context);
void launch(const op::Quantize& op, const LaunchContext& context);
void launch(const op::QuantizeGroup& op, const LaunchContext& context);
void launch(const op::Sum& op, const LaunchContext& context);
void launch(const op::Zero& op, const LaunchContext& context);
void launch(const op::Cast& op, const LaunchContext& context);
void launch(const op::AdamW& op, const LaunchContext& context);
void launch(const op::Muon& op, const LaunchContext& context);

// These two need no GPU. For the ops not listed above they give 0 and false.
int64_t op_workspace_bytes(const Op& op);

// Whether the op's kernel does all that is fused into it, FP8 copies included, at this shape.
bool op_can_fuse(const Op& op);

}  // namespace stoker::cuda
