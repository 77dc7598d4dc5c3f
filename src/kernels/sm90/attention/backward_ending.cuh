#pragma once

#include "kernels/generated/packs.cuh"
#include "kernels/sm90/attention/backward_plan.cuh"

// What becomes of dQ, dK and dV once they are summed. Each may go through generated code
// (codegen/ending.h) in place of being stored. A warp then has 16 rows of one head in shared
// memory. A few lanes share a row, and each holds a few channels from either half of it.
namespace stoker::kernels::hopper {

struct NoEnding {
  static constexpr bool kTakesQueries = false, kTakesKeys = false, kTakesValues = false;
  static constexpr bool kPrefetches = false;
  __device__ static void prefetch_rows(const BodyArguments&, int64_t, int, int) {}
};

// Positions past the end stand for the last.
__device__ __forceinline__ int token_of(const Sizes& sizes, int batch, int position) {
  return batch * sizes.length + min(position, sizes.length - 1);
}

// Asked for anew, or all that follows from it would be kept in registers between endings.
__device__ __forceinline__ uint32_t fresh_lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % kWarpThreads;
}

// The rows that a lane goes down, with kLanes lanes on each. Unless sequences may end within a
// warp's rows, those are neighbours in memory, which spares most of the arithmetic on addresses.
template <int kLanes, bool kRagged>
struct LaneRows {
  static constexpr int kRounds = kWarpRows * kLanes / kWarpThreads;

  __device__ LaneRows(const Sizes& sizes, Place at)
      : lane(fresh_lane_index()),
        head(at.head),
        last_round(sizes.length - 1 - at.position - first_row()),
        first_token(at.batch * sizes.length + (last_round < 0 ? 0 : at.position + first_row())) {}

  __device__ int first_row() const { return lane / kLanes * kRounds; }
  __device__ bool exists(int round) const { return (kRagged ? round : 0) <= last_round; }
  __device__ int token(int round) const {
    return first_token + (kRagged && !exists(round) ? 0 : round);
  }

  uint32_t lane;
  int head;
  int last_round;  // within the sequence; may be negative
  int first_token;
};

// A warp's 16 rows in shared memory.
struct StagedRows {
  const unsigned char* first_panel;
  int panel_stride;

  template <int kCount>
  __device__ generated::Pack<DType::bf16, kCount> load(int row, uint32_t channel) const {
    const int panel = channel / kPanelWidth;
    const uint32_t within = swizzled_offset(row, channel % kPanelWidth / 8) + channel % 8 * 2;
    return generated::Pack<DType::bf16, kCount>::load(first_panel + panel * panel_stride + within,
                                                      0);
  }
};

}  // namespace stoker::kernels::hopper
