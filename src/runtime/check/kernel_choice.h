#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ranks/ranks.h"
#include "runtime/run_plan.h"

namespace stoker {

struct ChoiceOptions {
  bool check = false;     // compare the kernels with the CPU, and pass over those that differ
  bool time_fp8 = false;  // take FP8 if a pass is faster in it, whatever the request says
};

struct KernelFindings {
  // "passed", "remembered" for a pass that an earlier run left in the cache, or "skipped".
  std::string check = "skipped";
  int64_t kernels = 0;  // that were compared just now
  double seconds = 0;
  double worst_share = 0;              // the largest error, as a share of what is allowed
  std::vector<std::string> fallbacks;  // each fault, with what the run did about it
  std::optional<double> fp8_speedup;   // bf16's time over FP8's
};

struct ChosenKernels {
  const Target* target = nullptr;  // the device's latest selection
  RunPlan plan;
  KernelFindings findings;
};

// Plans a run with the best kernels that are right on every rank's device. All ranks call it, and
// get the same choice. Each fault is logged. Throws RunError when no choice is left.
ChosenKernels choose_kernels(Device& device, PlanRequest request, const ChoiceOptions& options,
                             Ranks& ranks = Ranks::alone());

}  // namespace stoker
