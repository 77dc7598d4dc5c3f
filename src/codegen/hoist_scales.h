#pragma once

#include "compile/ops.h"

namespace stoker::codegen {

// A matmul's body in which products and FP8 loads give their stored values, and casts take the
// value to store. Their scales, and any other factor that is the same for every element, are
// collected and applied once where that is possible: an epilogue has only a few instructions for
// each value.
struct ScaledBody {
  Body body;
  // For each sink, the uniform step that its step is still to be multiplied by, or -1.
  std::vector<int32_t> factors;
  std::vector<bool> is_nonnegative;  // by step
};

ScaledBody hoist_scales(const op::Matmul& op);

}  // namespace stoker::codegen
