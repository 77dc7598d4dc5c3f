#pragma once

#include "backend/cuda/generated.h"
#include "backend/gpu_plan/gpu_target.h"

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
  // What was generated for the op, if anything.
  const codegen::Code* code = nullptr;
  const kernels::LoadedKernel* kernel = nullptr;
};

void launch(const op::Rows& op, const LaunchContext& context);
void launch(const op::CrossEntropy& op, const LaunchContext& context);
void launch(const op::OddsLoss& op, const LaunchContext& context);
void launch(const op::Sort& op, const LaunchContext& context);
void launch(const op::Slots& op, const LaunchContext& context);
void launch(const op::MergeSlots& op, const LaunchContext& context);
void launch(const op::Match& op, const LaunchContext& context);
void launch(const op::Scan& op, const LaunchContext& context);
void launch(const op::QuantizeGroup& op, const LaunchContext& context);
void launch(const op::Sum& op, const LaunchContext& context);
void launch(const op::Zero& op, const LaunchContext& context);
void launch(const op::Convert& op, const LaunchContext& context);
void launch(const op::Muon& op, const LaunchContext& context);

}  // namespace stoker::cuda
