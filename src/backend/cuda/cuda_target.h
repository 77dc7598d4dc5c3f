#pragma once

#include "backend/cuda/op_kernels.h"
#include "backend/device.h"
#include "kernels/attention.h"

namespace stoker::cuda {

// Also launches its attention kernel.
class CudaTarget final : public GpuTarget {
 public:
  CudaTarget(GpuCard card, const kernels::AttentionKernel& attention, bool deterministic)
      : GpuTarget(std::move(card), attention, deterministic), attention_(&attention) {}

  void launch(const op::Attention& op, const LaunchContext& context) const;
  void launch(const op::AttentionBackward& op, const LaunchContext& context) const;

 private:
  const kernels::AttentionKernel* attention_;
};

}  // namespace stoker::cuda
