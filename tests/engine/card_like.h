#pragma once

#include <algorithm>

#include "compile/target.h"

namespace stoker::testing {

// Gives the CPU the kind of schedule that a GPU gets: every ability, small chunks of the loss, and
// if wanted bf16.
class CardLike final : public Target {
 public:
  CardLike(const Target& cpu, DType type) : cpu_(&cpu), type_(type) {}

  DType compute_type() const override { return type_; }
  Abilities abilities() const override { return {true, true, true}; }
  bool takes_narrow_keys(const HeadLayout& /*heads*/) const override { return !pads_keys; }
  int64_t workspace_bytes(const KernelOp& op) const override { return cpu_->workspace_bytes(op); }
  std::string kernel_name(const KernelOp& op) const override { return cpu_->kernel_name(op); }
  int64_t loss_chunk_rows(int64_t /*vocab*/) const override { return chunk_rows; }

  bool can_fuse(const KernelOp& op) const override {
    KernelOp copy = op;
    size_t steps = 0;
    for (const Body* body : bodies_of(copy)) {
      const auto is_matrix = [](const Source& one) { return one.value.rows > 1; };
      if (std::ranges::count_if(body->sources, is_matrix) > most_sources) return false;
      steps += body->steps.size();
    }
    return std::holds_alternative<op::Rows>(op) || steps <= most_epilogue_steps;
  }

  int64_t chunk_rows = 48;
  int64_t most_sources = INT64_MAX;
  size_t most_epilogue_steps = SIZE_MAX;
  bool pads_keys = false;

 private:
  const Target* cpu_;
  DType type_;
};

}  // namespace stoker::testing
