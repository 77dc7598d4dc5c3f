#pragma once

#include "backend/device.h"
#include "codegen/code.h"
#include "kernels/needs/attention.h"

// What planning for a GPU needs. It touches no card and no CUDA header, and is in every build.
namespace stoker::cuda {

// The kernels that one card gets.
class GpuTarget : public Target {
 public:
  GpuTarget(GpuCard card, const kernels::AttentionNeeds& attention, bool deterministic)
      : card_(std::move(card)), attention_(&attention), deterministic_(deterministic) {}

  DType compute_type() const override { return DType::bf16; }
  bool can_fuse(const KernelOp& op) const override;
  Abilities abilities() const override;
  bool takes_narrow_keys(const HeadLayout& heads) const override;
  std::string source_of(const KernelOp& op) const override;
  int64_t workspace_bytes(const KernelOp& op) const override;
  std::string kernel_name(const KernelOp& op) const override;
  int64_t loss_chunk_rows(int64_t vocab) const override;

  // Nothing for an op whose kernels are all hand-written.
  std::optional<codegen::Code> generate(const KernelOp& op) const;

  bool is_deterministic() const { return deterministic_; }

 private:
  GpuCard card_;
  const kernels::AttentionNeeds* attention_;
  bool deterministic_;
};

// The card as the choice of kernels sees it.
GpuCard as_requested(GpuCard card, const KernelRequest& request);

// The kernel that a card gets when every trial passes.
const kernels::AttentionNeeds& planned_attention_needs(const GpuCard& card,
                                                       const KernelRequest& request);

kernels::AttentionShape shape_of(const op::Attention& op);
// What the kernel is given of the request's heads: narrow q and k are padded if it refuses them.
kernels::AttentionShape one_row(const kernels::AttentionNeeds& kernel,
                                const KernelRequest& request);

// Why the kernel cannot run the request's heads, or nothing.
std::string shape_obstacle(const kernels::AttentionNeeds& kernel, const KernelRequest& request);

// Null if it has none.
const Body* first_ending(const op::AttentionBackward& op);

// For an op other than a matmul or attention.
int64_t op_workspace_bytes(const KernelOp& op);

}  // namespace stoker::cuda
