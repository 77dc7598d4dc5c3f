#pragma once

#include "engine/runs.h"

// The engine's steps against the evaluator's.
namespace stoker::testing {

// Holds the losses, when training and when evaluating, to the evaluator's on the model as it was
// written, and each parameter's gradient to central differences along a random direction.
void expect_true_step(Device& device, const PlanRequest& request, double tolerance);

// An FP8 step is held to two things. Its final IR, with casts that round nothing, must give the
// step in full precision. And its kernels must give what that IR gives when it does round.
// `target` computes in f32.
void expect_true_fp8_step(Device& device, PlanRequest request, const Target& target);

}  // namespace stoker::testing
