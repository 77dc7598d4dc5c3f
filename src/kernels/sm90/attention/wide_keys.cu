// dK and dV for heads over 128. A persistent block takes tiles of 64 keys. For each head of the
// group it steps through the tiles of 64 queries that see them, from the last back to the diagonal.
//   warpgroup 0:  one thread draws tiles and loads K, V, Q and dO with TMA
//   warpgroup 1:  the scores and the weights, which it hands on, and dV in registers
//   warpgroup 2:  the gradients of the weights and of the scores, and dK in registers
// Each one's arithmetic runs under the other's products. The tensor cores bound a step, closely
// followed by L2, from which Q and dO come again for every 64 keys.
#include "kernels/sm90/attention/backward_plan.cuh"
#include "kernels/sm90/attention/backward_scores.cuh"
#include "kernels/sm90/attention/passes.h"
#include "kernels/sm90/attention/tile_order.cuh"
#include "kernels/sm90/attention/wide_tiles.cuh"

namespace stoker::kernels::hopper {
namespace {

struct WideKeyArguments {
  TensorMap q, k, v, d_out;
  TensorMap statistics;  // of (batch, head, 64 queries)
  WideResult d_k, d_v;
  Sizes sizes;
  TileOrder order;
  const int32_t* document_start;
  float scale;
  float log2_scale;
};

struct alignas(16) WideKeyTile {
  Place place;
  int last_query;  // where the last tile of queries that sees it starts; -1 ends the block's work
};

template <int kHeadSize>
struct WideKeyStorage {
  static constexpr int kSlots = kHeadSize == 192 ? 3 : 2;
  using Stream = TileStream<kHeadSize, kSlots>;

  unsigned char k[Stream::kTileBytes];
  unsigned char v[Stream::kTileBytes];
  unsigned char q[kSlots][Stream::kTileBytes];
  unsigned char d_out[kSlots][Stream::kTileBytes];
  uint4 weights[2][kWideRows / 16][kWarpgroup];  // in the order of each thread's registers
  WideStatistics statistics[kSlots];
  WideKeyTile tile;

  Handover tile_handover[1];        // tile, k and v
  Handover query_handover[kSlots];  // q and statistics
  Handover d_out_handover[kSlots];
  Handover weight_handover[2];

  __device__ Stream queries() { return {q, query_handover}; }
  __device__ Stream d_outs() { return {d_out, d_out_handover}; }

  __device__ void init() {
    tile_handover[0].init(1, kWideWarps * kWarpThreads);
    for (Handover& slot : query_handover) slot.init(1, kWideWarps);
    for (Handover& slot : d_out_handover) slot.init(1, kWideWarps);
    for (Handover& slot : weight_handover) slot.init(kWarpgroup, kWarpgroup);
    fence_mbarrier_init();
  }
};

__device__ __forceinline__ WideKeyTile draw_key_tile(const WideKeyArguments& args) {
  const Sizes& sizes = args.sizes;
  const int ticket = args.order.draw();
  if (ticket >= args.order.tiles) return {.last_query = -1};
  const auto [head, index] = args.order.find(ticket, sizes.batch * sizes.kv_heads);
  const Place place = {index * kWideRows, head % sizes.kv_heads, head / sizes.kv_heads};
  const int last_key = place.position + kWideRows - 1;
  int last = min(last_key + sizes.window, sizes.length - 1) / kWideRows;
  if (args.document_start) {  // bisects for the last tile that starts in a document of these keys
    const int32_t* starts = args.document_start + int64_t{place.batch} * sizes.length;
    for (int seeing = index; seeing < last;) {
      const int middle = (seeing + last + 1) / 2;
      if (starts[middle * kWideRows] <= last_key) {
        seeing = middle;
      } else {
        last = middle - 1;
      }
    }
  }
  return {place, last * kWideRows};
}

// Calls step(first query, head within the group, whether it is the tile's last step).
template <typename Step>
__device__ __forceinline__ void for_each_step(const WideKeyTile& tile, int group, Step step) {
  int query = tile.last_query;
  int head = 0;
#pragma unroll 1
  do {
    const bool is_diagonal = query == tile.place.position;
    step(query, head, is_diagonal && head == group - 1);
    query = is_diagonal ? tile.last_query : query - kWideRows;
    head += is_diagonal;
  } while (head < group);
}

// Run by one thread.
template <int kHeadSize>
__device__ __forceinline__ void load_key_tiles(const WideKeyArguments& args,
                                               WideKeyStorage<kHeadSize>& shared) {
  constexpr int kStatisticsBytes = sizeof(WideStatistics);
  const Sizes& sizes = args.sizes;
  auto queries = shared.queries();
  auto d_outs = shared.d_outs();
  const uint32_t tile_full = shared.tile_handover[0].full();
  for (RingCursor<1> drawn;; drawn.advance()) {
    const WideKeyTile tile = draw_key_tile(args);
    const auto announce = [&] {
      drawn.wait_empty(shared.tile_handover);
      shared.tile = tile;
    };
    if (tile.last_query < 0) {
      announce();
      return mbarrier_arrive(tile_full);
    }
    prefetch_tile<kHeadSize>(args.k, tile.place);
    prefetch_tile<kHeadSize>(args.v, tile.place);
    for_each_step(tile, sizes.group, [&](int query, int head, bool) {
      const Place at = {query, tile.place.head * sizes.group + head, tile.place.batch};
      const uint32_t statistics = shared_offset(&shared.statistics[queries.slot()]);
      const uint32_t full = queries.load(args.q, at, kStatisticsBytes);
      load_item<kStatisticsBytes>(
          statistics, args.statistics, full,
          (at.batch * sizes.heads + at.head) * args.order.tiles_per_head + query / kWideRows);
      d_outs.load(args.d_out, at);
      if (query != tile.last_query || head != 0) return;
      // K and V follow the first step's loads, which need not wait for the last tile to end.
      announce();
      mbarrier_arrive_expect(tile_full, sizeof(shared.k) + sizeof(shared.v));
      load_tile<kWideRows, kHeadSize>(shared_offset(shared.k), args.k, tile_full, tile.place,
                                      Eviction::first);
      load_tile<kWideRows, kHeadSize>(shared_offset(shared.v), args.v, tile_full, tile.place,
                                      Eviction::first);
    });
  }
}

// One warp of the two warpgroups that multiply. Scores are transposed here, a row for each key, so
// that the weights and their gradients feed the next products straight from registers.
template <int kHeadSize>
class WideKeyGradients {
  using Storage = WideKeyStorage<kHeadSize>;
  using Rows = ResidentRows<kHeadSize, kWideRows, kHeadSize == 192 ? 192 : 128>;
  static constexpr int kPacked = kWideRows / 4;

 public:
  // `warp` counts within the warpgroup.
  __device__ WideKeyGradients(const WideKeyArguments& args, Storage& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        queries_(shared.queries()),
        d_outs_(shared.d_outs()) {}

  __device__ __forceinline__ void sum_value_gradients() {
    while (take_tile()) {
      const Rows keys(shared_.k, warp_);
      const int key = first_row().position;
      float d_v[kHeadSize / 2] = {};
      for_each_step(tile_, args_.sizes.group, [&](int query, int, bool is_last) {
        float scores[kWideRows / 2];
        keys.start_dot_products(scores, queries_.wait());
        const WideStatistics& statistics = shared_.statistics[queries_.slot()];
        const bool on_edge = is_on_edge(statistics, key, query);
        finish_dot_products(scores, is_last);
        if (on_edge) hide_unseen_keys(scores, statistics, key + lane_index() / 4, query);
        uint32_t weights[kPacked];
        pack_weights(weights, scores, statistics, args_.log2_scale);
        give_weights(weights);
        queries_.release();
        add(d_v, weights, d_outs_.wait());
        d_outs_.release();
      });
      args_.d_v.write(first_row(), d_v, 1, 1);
    }
  }

  __device__ __forceinline__ void sum_key_gradients() {
    while (take_tile()) {
      const Rows values(shared_.v, warp_);
      float d_k[kHeadSize / 2] = {};
      for_each_step(tile_, args_.sizes.group, [&](int, int, bool is_last) {
        float d_weights[kWideRows / 2];
        values.start_dot_products(d_weights, d_outs_.wait());
        finish_dot_products(d_weights, is_last);
        d_outs_.release();
        const uint32_t queries = queries_.wait();
        uint32_t weights[kPacked], gradients[kPacked];
        take_weights(weights);
        pack_score_gradients(gradients, weights, d_weights, shared_.statistics[queries_.slot()]);
        add(d_k, gradients, queries);
        queries_.release();
      });
      args_.d_k.write(first_row(), d_k, args_.scale, args_.scale);
    }
  }

 private:
  __device__ Place first_row() const {
    return {tile_.place.position + warp_ * kWarpRows, tile_.place.head, tile_.place.batch};
  }

  __device__ __forceinline__ bool take_tile() {
    drawn_.wait_full(shared_.tile_handover);
    drawn_.advance();
    const WideKeyTile tile = shared_.tile;
    tile_ = {{warp_uniform(tile.place.position), tile.place.head, tile.place.batch},
             warp_uniform(tile.last_query)};
    return tile_.last_query >= 0;
  }

  // After the tile's last, the next K and V may come.
  __device__ __forceinline__ void finish_dot_products(float (&products)[kWideRows / 2],
                                                      bool is_last) const {
    wgmma_wait<0>();
    pin_registers(products);
    if (is_last) mbarrier_arrive(shared_.tile_handover[0].empty());
  }

  static __device__ __forceinline__ void add(float (&sums)[kHeadSize / 2],
                                             uint32_t (&factors)[kPacked], uint32_t tile) {
    pin_registers(factors);
    pin_registers(sums);
    start_adding(sums, factors, tile);
    wgmma_wait<0>();
    pin_registers(sums);
  }

  __device__ __forceinline__ void give_weights(const uint32_t (&weights)[kPacked]) {
    handed_.wait_empty(shared_.weight_handover);
#pragma unroll
    for (int i = 0; i < kPacked; i += 4) {
      shared_.weights[handed_.slot][i / 4][threadIdx.x % kWarpgroup] = {
          weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    }
    mbarrier_arrive(shared_.weight_handover[handed_.slot].full());
    handed_.advance();
  }

  __device__ __forceinline__ void take_weights(uint32_t (&weights)[kPacked]) {
    handed_.wait_full(shared_.weight_handover);
#pragma unroll
    for (int i = 0; i < kPacked; i += 4) {
      const uint4 four = shared_.weights[handed_.slot][i / 4][threadIdx.x % kWarpgroup];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z,
      weights[i + 3] = four.w;
    }
    mbarrier_arrive(shared_.weight_handover[handed_.slot].empty());
    handed_.advance();
  }

  const WideKeyArguments& args_;
  Storage& shared_;
  const int warp_;
  typename Storage::Stream queries_, d_outs_;
  RingCursor<1> drawn_;
  RingCursor<2> handed_;
  WideKeyTile tile_;
};

template <int kHeadSize>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_key_gradients_kernel(const __grid_constant__ WideKeyArguments args) {
  auto& shared = shared_storage<WideKeyStorage<kHeadSize>>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) load_key_tiles(args, shared);
  } else if (warp < 8) {
    grow_registers<240>();
    WideKeyGradients<kHeadSize>(args, shared, warp - 4).sum_value_gradients();
  } else {
    grow_registers<240>();
    WideKeyGradients<kHeadSize>(args, shared, warp - 8).sum_key_gradients();
  }
}

// These tiles are longer than those of queries, and need larger sections to end together.
TileOrder key_tile_order(const AttentionShape& shape) {
  const int64_t group_bytes = shape.heads / shape.kv_heads * head_pair_bytes(shape);
  return make_tile_order(shape, shape.kv_heads, kWideRows, group_bytes, 24 * kMiB);
}

}  // namespace

void wide_key_gradients(const AttentionBackward& pass, const TensorMap& statistics,
                        cudaStream_t stream) {
  const AttentionForward& forward = pass.forward;
  const AttentionShape& shape = forward.shape;
  const WideKeyArguments args = {
      .q = make_key_map(forward.q, shape, shape.heads, kWideRows),
      .k = make_key_map(forward.k, shape, shape.kv_heads, kWideRows),
      .v = make_value_map(forward.v, shape, shape.kv_heads, kWideRows),
      .d_out = make_value_map(pass.d_out, shape, shape.heads, kWideRows),
      .statistics = statistics,
      .d_k = {pass.d_k, shape, shape.query_size()},
      .d_v = {pass.d_v, shape, shape.head_size},
      .sizes = sizes_of(shape),
      .order = key_tile_order(shape),
      .document_start = forward.document_start,
      .scale = forward.scale,
      .log2_scale = forward.scale * kLog2E,
  };
  with_wide_kernel_size(shape, [&]<int kHeadSize>() {
    launch_persistent<WideKeyStorage<kHeadSize>>(wide_key_gradients_kernel<kHeadSize>,
                                                 args.order.blocks(), kWideThreads, args, stream,
                                                 "hopper attention key gradients");
  });
}

}  // namespace stoker::kernels::hopper
