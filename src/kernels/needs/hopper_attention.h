#pragma once

#include "kernels/needs/attention.h"
#include "kernels/sm90/attention/layout.h"

namespace stoker::kernels::hopper {

Sizes sizes_of(const AttentionShape& shape);
BackwardLayout backward_layout(const AttentionShape& shape);

// Byte offsets of the workspace's parts, after the sums.
struct BackwardWorkspace {
  int64_t statistics, counters, bytes;

  BackwardWorkspace(const AttentionShape& shape, const BackwardLayout& plan);
};

}  // namespace stoker::kernels::hopper
