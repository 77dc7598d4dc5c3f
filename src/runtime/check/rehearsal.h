#pragma once

#include "runtime/check/lockstep.h"

// Runs a plan's kernels on made-up weights and tokens, before the run has taken its memory.
namespace stoker {

// The same model, and so the same generated kernels, on few enough tokens for the CPU to follow.
// Only the kernel that hashes n-grams differs, since their tables shrink.
PlanRequest short_request(const RunPlan& plan);

// A verdict for each distinct kernel of a short step. Only the last can have a fault, and if a
// kernel could not be compiled or launched, that one has no node.
std::vector<KernelVerdict> check_kernels(Device& device, const RunPlan& plan);

// What a pass of the plan takes for each sequence.
double time_a_sequence_ms(Device& device, RunPlan plan);

}  // namespace stoker
