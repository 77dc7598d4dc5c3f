#pragma once

#include <cstdint>
#include <string>

#include "kernels/attention.h"

namespace stoker::kernels {

struct AttentionVerdict {
  std::string faults;      // a line for each wrong tensor; empty when all are right
  double worst_ratio = 0;  // the largest error, as a share of what is allowed
  int64_t reference_bytes = 0;
};

// Judges a finished forward and backward pass against an fp32 truth that shares no code with any
// kernel and needs memory linear in the length. The output and each gradient may have twice the
// largest and twice the root-mean-square error of unfused bf16 attention, plus a small floor.
// Head sizes go up to 256.
AttentionVerdict judge_attention(const AttentionBackward& results);

}  // namespace stoker::kernels
