#pragma once

#include "compile/call/call_plan.h"

namespace stoker {

inline constexpr int64_t kPlaceAlignment = 256;

// Where a call's schedule takes things to be. It is made as a preset's is, for regions that do not
// exist.
struct CallLayout {
  struct Bound {
    Value value;
    Owned kind = Owned::input;
    size_t number = 0;
  };

  std::vector<Bound> bound;
  std::vector<WeightBlock> blocks;
  Value cotangent, factor;  // if present, their product multiplies every gradient at the end
};

// Cuts the schedule into the plan's two passes, and points them at the caller's tensors. Weights
// and gradients are used in place where the types and the layout allow, and are otherwise
// converted.
void relocate(Graph schedule, const CallLayout& layout, const Target& target, CallPlan& plan);

}  // namespace stoker
