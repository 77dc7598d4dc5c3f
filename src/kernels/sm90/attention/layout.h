#pragma once

#include <cstdint>

// The sizes that planning and the kernels share. backward_plan.cuh explains the backward pass's.
namespace stoker::kernels::hopper {

inline constexpr int kPanelWidth = 64;

// Kernels exist for heads of 64, 96, 128, 192 and 256. TMA fills the channels that a tensor lacks
// with zeros and leaves them out of stores, so each kernel also serves the sizes below its own.
constexpr int stored_width(int head_size) {
  return (head_size + kPanelWidth - 1) / kPanelWidth * kPanelWidth;
}

constexpr int tile_bytes(int rows, int head_size) { return rows * stored_width(head_size) * 2; }

// Wide heads have kernels of their own, wide_*.cu.
constexpr bool is_wide(int64_t head_size) { return head_size > 128; }

// An AttentionShape in 32 bits, its window cut to the length.
struct Sizes {
  int batch, length, heads, kv_heads, group, window;
};

inline constexpr int kKeyTile = 128;

// Unless heads are wide, a query tile has 8192 values, and its dQ is computed in two halves of
// 64 x 64.
inline constexpr int kHalves = 2;
inline constexpr int kHalfValues = 64 * 64;
constexpr int query_tile_rows(int head_size) {
  return is_wide(head_size) ? 64 : kHalves * kHalfValues / stored_width(head_size);
}

// What the main kernel needs to know of each query in a tile.
template <int kRows>
struct alignas(128) QueryStatistics {
  float log2_sum[kRows];  // infinite past the end, which makes those weights zero
  float delta[kRows];     // the sum of out * d_out
  int first_key[kRows];
};

using WideStatistics = QueryStatistics<64>;

struct BackwardLayout {
  Sizes sizes;
  int query_tiles;  // of one head
  int key_tiles;
  int units;
  int lanes;
  int slots;        // units whose sums exist at once; unit u uses those of u % slots
  int inner_heads;  // how many heads of a group share a pass over the query tiles
  int tickets;

  int64_t sum_halves() const { return int64_t{slots} * sizes.group * query_tiles * kHalves; }
};

}  // namespace stoker::kernels::hopper
