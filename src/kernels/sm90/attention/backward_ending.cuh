#pragma once

#include "kernels/generated/packs.cuh"
#include "kernels/sm90/attention/backward_plan.cuh"

// What becomes of dQ, dK and dV once they are summed. At head size 128 each may go through
// generated code (codegen/ending.h) in place of being stored. A warp then has 16 rows of one head
// in shared memory. Each half of it goes down eight of them, and a lane holds four channels of each
// panel.
namespace stoker::kernels::hopper {

struct NoEnding {
  static constexpr bool kTakesQueries = false, kTakesKeys = false, kTakesValues = false;
  static constexpr bool kPrefetches = false;
  __device__ static void prefetch_rows(const BodyArguments&, int64_t, int, int) {}
};

inline constexpr int kLaneChannels = 4;
inline constexpr int kRowLanes = kPanelWidth / kLaneChannels;
inline constexpr int kRounds = kWarpRows * kRowLanes / kWarpThreads;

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

// The rows that a lane goes down.
struct LaneRows {
  __device__ LaneRows(const Sizes& sizes, Place at)
      : lane(fresh_lane_index()),
        head(at.head),
        first_token(token_of(sizes, at.batch, at.position + first_row())),
        last_round(sizes.length - 1 - at.position - first_row()) {}

  __device__ int first_row() const { return lane / kRowLanes * kRounds; }
  __device__ int token(int round) const { return first_token + max(min(round, last_round), 0); }

  uint32_t lane;
  int head, first_token;
  int last_round;  // within the sequence; may be negative
};

// A warp's 16 rows in shared memory.
struct StagedRows {
  const unsigned char* panels[2];

  __device__ generated::Pack<DType::bf16, kLaneChannels> operator()(const LaneRows& rows, int round,
                                                                    int panel) const {
    const uint32_t start = rows.first_row() * kPanelRowBytes + rows.lane % kRowLanes * 8;
    const uint32_t at = (start ^ (round * 16)) + round * kPanelRowBytes;
    return generated::Pack<DType::bf16, kLaneChannels>::load(panels[panel] + at, 0);
  }
};

}  // namespace stoker::kernels::hopper
