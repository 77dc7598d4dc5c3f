#pragma once

#include "codegen/code.h"
#include "compile/ops.h"

// Bodies inside the Hopper attention's backward pass, through which its gradients leave.
namespace stoker::codegen {

// The warps that run an ending have few registers to spare, and the tensor cores wait for them.
bool endings_fit(const op::AttentionBackward& op);

Code generate_endings(const op::AttentionBackward& op);

}  // namespace stoker::codegen
