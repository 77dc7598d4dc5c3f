#pragma once

#include <atomic>

#include "core/arithmetic.h"
#include "kernels/sm90/attention/launching.cuh"

// The order in which persistent blocks draw tiles that do not depend on each other.
namespace stoker::kernels::hopper {

// Blocks draw tiles from a counter, which the last draw returns to zero. Launches use the counters
// in rotation, so that those on different streams do not meet.
inline constexpr int kCounters = 4096;
static __device__ unsigned tile_counters[kCounters];

// Heads go in sections whose shared operands fit in L2. Within one, the longest tiles go first.
struct TileOrder {
  int tiles;
  int tiles_per_head;
  int section_heads;
  int counter;

  struct Entry {
    int head;  // counted through the batch
    int rank;  // 0 for the head's longest tile
  };

  // A block stops at its first ticket that is `tiles` or more.
  __device__ int draw() const { return atomicInc(&tile_counters[counter], tiles + gridDim.x - 1); }

  __device__ Entry find(int ticket, int all_heads) const {
    const int section_tiles = section_heads * tiles_per_head;
    const int first_head = ticket / section_tiles * section_heads;
    const int heads = min(section_heads, all_heads - first_head);
    const int within = ticket % section_tiles;
    return {first_head + within % heads, within / heads};
  }

  int blocks() const { return std::min(tiles, multiprocessor_count()); }
};

// For tiles of `rows` positions in `heads` heads, either the queries' or the keys'. A KV head's
// tiles share `shared_bytes`, and a section may share `budget`.
inline TileOrder make_tile_order(const AttentionShape& shape, int64_t heads, int rows,
                                 int64_t shared_bytes, int64_t budget) {
  static std::atomic<unsigned> launches = 0;
  const int64_t tiles_per_head = ceil_div(shape.length, rows);
  const int64_t kv_heads = shape.batch * shape.kv_heads;
  const int64_t sections = ceil_div(kv_heads * shared_bytes, budget);
  return {.tiles = static_cast<int>(shape.batch * heads * tiles_per_head),
          .tiles_per_head = static_cast<int>(tiles_per_head),
          .section_heads = static_cast<int>(ceil_div(kv_heads, sections) * heads / shape.kv_heads),
          .counter = static_cast<int>(launches++ % kCounters)};
}

inline constexpr int kQueryTile = 128;

struct alignas(16) QueryTile {
  Place place;
  int steps;  // tiles of keys, from the diagonal backwards; 0 ends the block's work
};

inline TileOrder query_tile_order(const AttentionShape& shape) {
  return make_tile_order(shape, shape.heads, kQueryTile, head_pair_bytes(shape), 12 * kMiB);
}

template <int kKeys>
__device__ QueryTile draw_query_tile(const TileOrder& order, const Sizes& sizes,
                                     const int32_t* document_start) {
  const int ticket = order.draw();
  if (ticket >= order.tiles) return {};
  const auto [head, rank] = order.find(ticket, sizes.batch * sizes.heads);
  const int index = order.tiles_per_head - 1 - rank;
  const Place place = {index * kQueryTile, head % sizes.heads, head / sizes.heads};
  const int first_key = first_visible_key(sizes, document_start, place.batch, place.position);
  return {place, (index + 1) * (kQueryTile / kKeys) - max(first_key, 0) / kKeys};
}

}  // namespace stoker::kernels::hopper
