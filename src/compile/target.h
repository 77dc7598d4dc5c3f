#pragma once

#include <string>

#include "compile/ops.h"

namespace stoker {

// What compiling a graph needs to know of a backend. Its answers depend on the op alone and need
// no hardware, so `plan` and the tests can stand in for any card.
class Target {
 public:
  virtual ~Target() = default;

  virtual DType compute_type() const = 0;

  // Whether one kernel runs this op with its bodies, and is likely faster than two would be.
  virtual bool can_fuse(const KernelOp& op) const = 0;

  struct Abilities {
    // An FP8 weight gradient may leave one operand with a row for each token.
    bool transposes_fp8_operand = false;
    // Attention's gradient can be given its sums of out * d_out.
    bool takes_out_dots = false;
    // A matmul's body runs beside other matmuls' work, so it can do most of the softmax.
    bool hides_epilogues = false;
  };
  virtual Abilities abilities() const = 0;

  // Whether attention runs on these heads, whose q and k are narrower than v, as they are.
  virtual bool takes_narrow_keys(const HeadLayout& /*heads*/) const { return true; }

  // Scratch memory that the op's kernel needs while it runs.
  virtual int64_t workspace_bytes(const KernelOp& op) const = 0;

  // Such as "cublaslt" or "hopper".
  virtual std::string kernel_name(const KernelOp& op) const = 0;

  // The CUDA source that is generated for the op, if any.
  virtual std::string source_of(const KernelOp& /*op*/) const { return {}; }

  // How many rows of logits to hold at once.
  virtual int64_t loss_chunk_rows(int64_t vocab) const = 0;
};

}  // namespace stoker
