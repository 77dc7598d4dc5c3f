#pragma once

#include <optional>

#include "codegen/hoist_scales.h"

// How a body fits inside the Hopper matmul, where a thread holds 128 accumulators of four rows and
// has about a hundred registers for all else.
namespace stoker::codegen {

enum class StepKind : uint8_t {
  unused,
  uniform,  // one value for the whole matrix
  narrow,   // one for each row and group of columns
  vector,   // a load of one value for each column
  side,     // a load of whole boxes, through shared memory
  fringe,   // a load of a padded matrix that covers only the first columns
  wide,     // computed for each element
};

// One loop over the elements of a box. It takes in at most one box, and writes its sinks' boxes, so
// that few are in registers at once.
struct Segment {
  int32_t side = -1;  // the step that it takes
  std::vector<int32_t> steps;
  std::vector<int32_t> sums;  // the reductions that it adds to
  std::vector<size_t> sinks;
};

// A sweep over the boxes. Between two of them, reductions are completed.
struct Pass {
  int32_t stage = 0;
  std::vector<Segment> segments;
  std::vector<int32_t> carried;  // steps that later passes read
  bool pairs_boxes = false;      // it takes both boxes of a block at once, as a roll joins them
};

struct EpiloguePlan {
  ScaledBody scaled;
  int64_t tile_cols = 0;
  std::vector<StepKind> kinds;
  std::vector<int32_t> stages;
  std::vector<Pass> passes;
  int32_t held = -1;       // a side that stays in registers from the first pass to the second
  int exchanged_sums = 0;  // not 0: reductions span tiles, and each pass covers both blocks
  bool transposes = false;

  const Body& body() const { return scaled.body; }
  int64_t boxes_across() const;
};

// Nothing if the kernel cannot run the matmul with its body, or only with spills.
std::optional<EpiloguePlan> plan_epilogue(const op::Matmul& op, bool deterministic);

}  // namespace stoker::codegen
