#pragma once

#include "backend/cuda/op_kernels.h"
#include "backend/device.h"
#include "kernels/attention.h"

namespace stoker::cuda {

// The kernels that one card gets. It never touches the card.
class CudaTarget final : public Target {
 public:
  CudaTarget(GpuCard card, const kernels::AttentionKernel& attention, bool deterministic)
      : card_(std::move(card)), attention_(&attention), deterministic_(deterministic) {}

  DType compute_type() const override { return DType::bf16; }
  bool can_fuse(const KernelOp& op) const override;
  Abilities abilities() const override;
  std::string source_of(const KernelOp& op) const override;
  int64_t workspace_bytes(const KernelOp& op) const override;
  std::string kernel_name(const KernelOp& op) const override;
  int64_t loss_chunk_rows(int64_t vocab) const override;

  // Nothing for an op whose kernels are all hand-written.
  std::optional<codegen::Code> generate(const KernelOp& op) const;

  void launch(const op::Attention& op, const LaunchContext& context) const;
  void launch(const op::AttentionBackward& op, const LaunchContext& context) const;

 private:
  GpuCard card_;
  const kernels::AttentionKernel* attention_;
  bool deterministic_;
};

}  // namespace stoker::cuda
