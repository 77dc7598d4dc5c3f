#pragma once

#include "compile/graph.h"

namespace stoker {

// The least work that an op does: its matrix arithmetic, and each operand moved once.
struct Cost {
  double flops = 0;
  double bytes = 0;
  bool fp8 = false;  // the arithmetic runs at the FP8 rate
};

Cost cost_of(const KernelOp& op);

// One name for the ops that do the same job in every layer, with what was fused into them, such
// as "up: matmul+relu2".
std::string describe(const Node& node);

}  // namespace stoker
