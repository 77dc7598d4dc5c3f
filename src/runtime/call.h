#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/device.h"
#include "compile/call/call_plan.h"

namespace stoker {

// The addresses of one pass. Those that it does not touch may be null.
struct CallMemory {
  std::array<std::vector<std::byte*>, kOwnedKinds> owned;  // by Owned, and then by number
  std::byte* scratch = nullptr;
};

// What the choice of kernels for an outline depends on.
KernelRequest kernels_for(const Outline& outline, int64_t length, bool deterministic);

int64_t scratch_bytes(const CallPlan& plan, const CallPlan::Pass& pass);

// Runs a plan on the caller's memory, any number of times. Only the guesses for FP8 scales last
// from one call to the next.
class CompiledCall {
 public:
  // `device` must outlive it, and last have selected the kernels that the plan is for.
  CompiledCall(Device& device, const CallPlan& plan);

  // Gives the FP8 scales of what it saved, for the backward pass.
  std::vector<float> forward(const CallMemory& memory);
  void backward(const CallMemory& memory, std::vector<float> scales);

  // Runs the last pass again, on the same memory, and waits.
  std::vector<NodeTime> time_last_pass();

 private:
  struct Pass {
    std::unique_ptr<Program> program;
    size_t nodes = 0;
    size_t casts_end = 0;        // no later node casts to FP8
    std::vector<int64_t> sites;  // that it casts
  };

  Pass compile(const CallPlan::Pass& planned);
  void run(Pass& pass, const CallMemory& memory, std::vector<float>& scales);
  bool adapt_scales(const Pass& pass);

  Device& device_;
  const CallPlan& plan_;
  Allocation tables_;
  Allocation host_scales_;
  std::vector<float> next_scales_;
  Pass forward_, backward_;
  Pass* last_ = &forward_;
};

}  // namespace stoker
