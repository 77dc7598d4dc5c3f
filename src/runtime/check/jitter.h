#pragma once

#include "compile/ops.h"
#include "core/random.h"
#include "core/tensor.h"

namespace stoker {

// Disturbs a computation about as much as rounding to bf16 would. How far its result then moves
// shows how much it magnifies rounding, as a sum that cancels or a comparison at its threshold
// does.
class Jitter {
 public:
  // Numbers 2n and 2n + 1 push each value in opposite directions.
  explicit Jitter(int number);

  // Each step of its bodies is scaled a little.
  KernelOp disturbed(KernelOp op);

  // On the host. Integers stay as they are.
  void disturb(const Tensor& tensor);

 private:
  float factor();
  template <typename Code>
  void nudge(Code& code, Code largest, int64_t one_in);

  Random random_;
  int sign_;
};

}  // namespace stoker
