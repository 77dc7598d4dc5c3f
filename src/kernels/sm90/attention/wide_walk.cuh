#pragma once

#include "kernels/sm90/attention/softmax.cuh"
#include "kernels/sm90/attention/tile_order.cuh"
#include "kernels/sm90/attention/wide_tiles.cuh"

// How the output and dQ of wide heads are both made: a block takes a tile of 128 queries and walks
// its keys 64 at a time, from the diagonal backwards.
namespace stoker::kernels::hopper {

// The kResident tensors have a row for each query: Q, and for dQ also dO.
template <int kResident>
struct WalkArguments {
  TensorMap resident[kResident];
  TensorMap k, v;
  Sizes sizes;
  TileOrder order;
  const int32_t* document_start;
  float log2_scale;
};

// Fills in the first resident tensor only.
template <int kResident>
WalkArguments<kResident> walk_arguments(const AttentionForward& pass) {
  const AttentionShape& shape = pass.shape;
  return {.resident = {make_key_map(pass.q, shape, shape.heads, kQueryTile)},
          .k = make_key_map(pass.k, shape, shape.kv_heads, kWideRows),
          .v = make_value_map(pass.v, shape, shape.kv_heads, kWideRows),
          .sizes = sizes_of(shape),
          .order = query_tile_order(shape),
          .document_start = pass.document_start,
          .log2_scale = pass.scale * kLog2E};
}

template <int kHeadSize, int kResident, int kValueSlots>
struct WalkStorage {
  static constexpr int kKeySlots = 2;
  using Keys = TileStream<kHeadSize, kKeySlots>;
  using Values = TileStream<kHeadSize, kValueSlots>;

  unsigned char resident[kResident][tile_bytes(kQueryTile, kHeadSize)];
  unsigned char k[kKeySlots][Keys::kTileBytes];
  unsigned char v[kValueSlots][Values::kTileBytes];
  QueryTile tile;
  Handover tile_handover[1];  // tile and resident
  Handover key_handover[kKeySlots];
  Handover value_handover[kValueSlots];

  __device__ Keys keys() { return {k, key_handover}; }
  __device__ Values values() { return {v, value_handover}; }

  __device__ void init() {
    tile_handover[0].init(1, kWideWarps * kWarpThreads);
    for (Handover& slot : key_handover) slot.init(1, kWideWarps);
    for (Handover& slot : value_handover) slot.init(1, kWideWarps);
    fence_mbarrier_init();
  }
};

// Run by one thread.
template <int kHeadSize, int kResident, int kValueSlots>
__device__ __forceinline__ void load_walks(const WalkArguments<kResident>& args,
                                           WalkStorage<kHeadSize, kResident, kValueSlots>& shared) {
  auto keys = shared.keys();
  auto values = shared.values();
  const uint32_t tile_full = shared.tile_handover[0].full();
  for (RingCursor<1> drawn;; drawn.advance()) {
    const QueryTile tile = draw_query_tile<kWideRows>(args.order, args.sizes, args.document_start);
    Place at = {tile.place.position + kWideRows, tile.place.head / args.sizes.group,
                tile.place.batch};
    if (tile.steps > 0) {  // this much need not wait for the last tile to end
      for (const TensorMap& map : args.resident) prefetch_tile<kHeadSize>(map, tile.place);
      keys.load(args.k, at);
    }
    drawn.wait_empty(shared.tile_handover);
    shared.tile = tile;
    if (tile.steps == 0) return mbarrier_arrive(tile_full);
    mbarrier_arrive_expect(tile_full, sizeof(shared.resident));
#pragma unroll
    for (int i = 0; i < kResident; ++i) {
      load_tile<kQueryTile, kHeadSize>(shared_offset(shared.resident[i]), args.resident[i],
                                       tile_full, tile.place, Eviction::first);
    }
    values.load(args.v, at);
#pragma unroll 1
    for (int step = 1; step < tile.steps; ++step) {
      at.position -= kWideRows;
      keys.load(args.k, at);
      values.load(args.v, at);
    }
  }
}

// A block's whole work. Each multiplying warp calls multiply(its number).
template <int kResident, typename Storage, typename Multiply>
__device__ __forceinline__ void run_walks(const WalkArguments<kResident>& args, Storage& shared,
                                          Multiply multiply) {
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) load_walks(args, shared);
  } else {
    grow_registers<240>();
    multiply(warp - 4);
  }
}

// A multiplying warp's way through the tiles that its block draws.
template <typename Storage>
class Walk {
 public:
  __device__ Walk(Storage& shared, int warp)
      : keys(shared.keys()), values(shared.values()), shared_(shared), warp_(warp) {}

  // Goes to the warpgroup's diagonal in the next tile, if there is one.
  __device__ __forceinline__ bool take_tile(const Sizes& sizes, const int32_t* document_start) {
    drawn_.wait_full(shared_.tile_handover);
    drawn_.advance();
    const QueryTile tile = shared_.tile;
    const int steps = warp_uniform(tile.steps);
    if (steps == 0) return false;
    const int position = warp_uniform(tile.place.position);
    rows = {position + warp_ * kWarpRows, tile.place.head, tile.place.batch};
    key_ = position + warp_ / 4 * kWideRows;
    last_key_ = position + kQueryTile - steps * kWideRows;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      first_key_[row] = first_visible_key(sizes, document_start, rows.batch, query(row));
    }
    if (warp_ < 4) {  // the first keys lie after all of this warpgroup's queries
      keys.skip();
      values.skip();
    }
    return true;
  }

  // Of this thread's upper (0) or lower (1) row.
  __device__ int query(int row) const { return rows.position + lane_index() / 4 + 8 * row; }

  __device__ bool is_last_step() const { return key_ == last_key_; }
  __device__ void step_back() { key_ -= kWideRows; }

  // To be called once in each step, when its products have read the resident tiles.
  __device__ __forceinline__ void release_resident_if_last() const {
    if (is_last_step()) mbarrier_arrive(shared_.tile_handover[0].empty());
  }

  __device__ bool is_on_diagonal() const { return key_ + kWideRows > rows.position; }

  __device__ __forceinline__ void hide_later_keys(float (&scores)[kWideRows / 2]) const {
    hide_columns<true>(scores, query(0) - own_key(), query(1) - own_key());
  }

  __device__ __forceinline__ void hide_early_keys(float (&scores)[kWideRows / 2]) const {
    if (!__any_sync(0xffffffff, first_key_[1] > key_)) return;
    hide_columns<false>(scores, first_key_[0] - own_key(), first_key_[1] - own_key());
  }

  typename Storage::Keys keys;
  typename Storage::Values values;
  Place rows;  // the first of the warp's 16

 private:
  // Of this thread's first column.
  __device__ int own_key() const { return key_ + 2 * (lane_index() % 4); }

  Storage& shared_;
  const int warp_;
  RingCursor<1> drawn_;
  int key_, last_key_;  // where this step's keys start, and the last step's
  int first_key_[2];
};

}  // namespace stoker::kernels::hopper
