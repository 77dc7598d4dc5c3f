#pragma once

#include "ir/graph.h"

namespace stoker {

// Training FLOPs for one token, forward and backward.
struct FlopCounts {
  int64_t model = 0;     // only the work that the model needs: MFU
  int64_t dense = 0;     // masked keys too, as PaLM and autoresearch count
  int64_t hardware = 0;  // what really runs, recomputation included: HFU
  // The parts of `model` (and `dense`), and of `hardware`, that run in FP8.
  int64_t model_fp8 = 0;
  int64_t hardware_fp8 = 0;
};

// Attention's products for one token, on average over a sequence. `width` sums their columns over
// the heads: those of q for the scores, and of the result for the values. Masked keys do not count.
double attention_flops(int64_t width, int64_t length, int64_t window);

// Of a forward graph, for a run with no recomputed layers and no FP8.
FlopCounts count_flops(const ir::Graph& forward, int64_t length);

}  // namespace stoker
