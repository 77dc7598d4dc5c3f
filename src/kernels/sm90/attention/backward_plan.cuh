#pragma once

#include "core/arithmetic.h"
#include "kernels/sm90/attention/backward_turns.cuh"

// How the backward pass divides and orders its work.
//
// A block takes a tile of 128 keys of one KV head (a "unit" is a KV head of one sequence) and steps
// through the query tiles that see it, from the last back to the diagonal. So a query tile's dQ is
// a sum over several blocks. They add in the order of their keys, taking turns by a counter: the
// first stores its part, and the last, which is on the diagonal, reads the sum and writes bf16.
// No pass clears or converts the sums, they stay in L2, and every run gives the same bits.
//
// A block waits only for tiles that were drawn before its own, and only running blocks draw, so the
// oldest tile always advances, however few multiprocessors are free. To keep a block from waiting
// at all, units run side by side in "lanes", which puts a few steps between the starts of a unit's
// neighbouring tiles.
namespace stoker::kernels::hopper {

struct alignas(16) KeyTile {
  int key;  // the first
  int kv_head;
  int batch;
  int unit;  // -1 ends the block's work
};

struct BackwardPlan : BackwardLayout {
  // Draws the next tile. Lanes start at staggered times, which mixes long and short tiles and ends
  // the launch on short ones; tickets from before a lane's start or after its end are passed over.
  __device__ KeyTile draw(int* counter) const {
    for (;;) {
      const uint32_t ticket = atomicAdd(counter, 1);
      if (ticket >= tickets) return {.unit = -1};
      const uint32_t lane = ticket % lanes;
      const int place = ticket / lanes - lane * key_tiles / lanes;
      const int unit = place / key_tiles * lanes + lane;
      if (place < 0 || unit >= units) continue;
      return {place % key_tiles * kKeyTile, unit % sizes.kv_heads, unit / sizes.kv_heads, unit};
    }
  }

  template <int kRows>
  __device__ int last_query_tile(int key) const {
    return static_cast<uint32_t>(min(key + kKeyTile - 1 + sizes.window, sizes.length - 1)) / kRows;
  }

  // Calls step(first query, head within the group) for each step of the tile that starts at `key`.
  template <int kRows, typename Step>
  __device__ __forceinline__ void for_each_step(int key, Step step) const {
    const int last = last_query_tile<kRows>(key) * kRows;
    int query = last;
    int first_head = 0;
    int head = 0;
#pragma unroll 1
    do {
      step(query, head);
      if (++head == first_head + inner_heads) {
        query -= kRows;
        if (query < key) query = last, first_head = head;
        head = first_head;
      }
    } while (head < sizes.group);
  }

  // The first key of the first tile that adds to the dQ of the tile at `query`.
  __device__ int first_contributor(int query) const {
    return max(query - sizes.window, 0) & -kKeyTile;
  }
};

// Arrays in the workspace are loaded through tensor maps, in lines of bytes. A plain bulk copy
// would do, but racecheck takes that for a write by the thread that starts it (see warp_arrive).
inline constexpr int kLineBytes = 256;

template <int kItemBytes>
__device__ __forceinline__ void load_item(uint32_t to, const TensorMap& map, uint32_t barrier,
                                          int index) {
  static_assert(kItemBytes % kLineBytes == 0);
  tma_load(to, map, barrier, 0, index * (kItemBytes / kLineBytes));
}

template <int kItemBytes>
__device__ __forceinline__ void prefetch_item(const TensorMap& map, int index) {
  tma_prefetch(map, 0, index * (kItemBytes / kLineBytes));
}

struct BackwardArguments {
  TensorMap q, k, v, d_out, d_q, d_k, d_v;
  TensorMap statistics;  // QueryStatistics of (batch, head, query tile)
  TensorMap sums_to_read;
  BackwardPlan plan;
  float scale;
  float log2_scale;
  float* sums;  // halves of (slot, head within the group, query tile)
  int* turns;   // a counter for each of those halves
  int* ticket_counter;

  BodyArguments body;  // of the ending
};

// A block's shared memory. Steps alternate between two stages, and tiles between two places for K,
// so that a tile can start while the last one's dQ is being finished.
template <int kHeadSize>
struct BackwardStorage {
  static constexpr int kRows = query_tile_rows(kHeadSize);
  static constexpr int kKeyBytes = tile_bytes(kKeyTile, kHeadSize);
  static constexpr int kQueryBytes = tile_bytes(kRows, kHeadSize);
  static constexpr int kKeyWarps = kKeyTile / kWarpRows;

  unsigned char k[2][kKeyBytes];
  unsigned char v[kKeyBytes];
  unsigned char q[2][kQueryBytes];
  unsigned char d_out[2][kQueryBytes];
  unsigned char d_scores[2][kKeyTile * kRows * 2];  // a row for each key
  float4 d_q[kHalves][4][kHalfValues / 16];         // each warp's part, in its registers' order
  QueryStatistics<kRows> statistics[2];
  KeyTile tile[2];

  Handover tile_handover[2];   // tile and k
  Handover query_handover[2];  // q, d_out and statistics
  Handover d_scores_handover[2];
  Handover d_q_handover[kHalves];
  uint64_t v_full;
  TurnMailbox mailbox;

  // Where a key warp stages its dK and dV: its eighth of the stage of the tile's last step.
  __device__ unsigned char* staging(uint32_t stage, int warp) {
    return (warp < 4 ? q : d_out)[stage] + warp % 4 * (kQueryBytes / 4);
  }

  // Calls work(tile, its place) for each tile that the block draws. The whole warp calls this.
  template <typename Work>
  __device__ __forceinline__ void for_each_tile(Work work) {
    // A RingCursor would take a second register, which dQ's warps lack.
    for (uint32_t count = 0;; ++count) {
      mbarrier_wait(tile_handover[count % 2].full(), count / 2 % 2);
      const KeyTile& drawn = tile[count % 2];
      if (warp_uniform(drawn.unit) < 0) return;
      work(drawn, count % 2);
      mbarrier_arrive(tile_handover[count % 2].empty());
    }
  }
};

}  // namespace stoker::kernels::hopper
