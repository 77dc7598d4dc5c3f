#pragma once

#include "codegen/code.h"
#include "codegen/epilogue_plan.h"

namespace stoker::codegen {

// The Hopper matmul of kernels/sm90/gemm/fused_kernel.cuh, with this body as its epilogue.
Code generate_epilogue(const op::Matmul& op, const EpiloguePlan& plan);

}  // namespace stoker::codegen
