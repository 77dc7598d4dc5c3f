#pragma once

#include <optional>

#include "codegen/pack_writer.h"

// A body as a kernel of its own, for any card.
namespace stoker::codegen {

// A block is `across` by `down` threads. It takes strips of rows, one after another, and each of
// its rows of threads takes `run` rows of a strip. Bound by memory.
struct RowPlan {
  PackLayout layout;
  int64_t across = 1, down = 1;
  int64_t run = 1;
  int64_t blocks_across = 1;
  int64_t strips = 1;
  int64_t most_blocks_down = 1;  // each writes its own partial totals
  int shared_bytes = 0;
  // In the workspace: for each total its partial sums, and for a scatter what each chunk carries.
  std::vector<int64_t> offsets;
  int64_t workspace_bytes = 0;
};

// Nothing if no block can hold the body.
std::optional<RowPlan> plan_rows(const Body& body);

Code generate_rows(const Body& body, const RowPlan& plan);

}  // namespace stoker::codegen
