// Attention's forward pass. A persistent block takes tiles of 128 queries and walks each one's keys
// 128 at a time, from the diagonal backwards.
//   warpgroup 0:      one thread draws tiles and loads Q, K and V with TMA
//   warpgroups 1, 2:  64 queries each, with Q, the weights and the output in registers
// A step starts the next scores together with the last weights' product with V, and takes the
// softmax while that runs. The two warpgroups take turns at the tensor cores, and steps run on
// across tiles, so one's output is stored under the other's products. The tensor cores bound head
// size 128, and the exponentials head size 64.
#include "kernels/ptx/mma.cuh"
#include "kernels/sm90/attention/forward_cast.cuh"
#include "kernels/sm90/attention/launching.cuh"
#include "kernels/sm90/attention/passes.h"
#include "kernels/sm90/attention/softmax.cuh"
#include "kernels/sm90/attention/tile_order.cuh"

namespace stoker::kernels::hopper {
namespace {

constexpr int kTile = kQueryTile;  // queries, and keys
constexpr int kComputeWarps = kTile / kWarpRows;
constexpr int kThreads = 3 * kWarpgroup;

struct Arguments {
  TensorMap q, k, v, out;
  Sizes sizes;
  float scale;  // in powers of two
  float* log_sum_exp;
  const int32_t* document_start;
  TileOrder order;
  OutCast cast;
};

template <int kHeadSize>
struct Storage {
  static constexpr int kTileBytes = tile_bytes(kTile, kHeadSize);
  static constexpr int kSlots = kHeadSize > 64 ? 5 : 8;

  unsigned char q[kTileBytes];
  unsigned char ring[kSlots][kTileBytes];  // K and V tiles, in the order of their use
  unsigned char out[kComputeWarps][kTileBytes / kComputeWarps];
  QueryTile tile;  // handed over with q
  Handover q_handover[1];
  Handover ring_handover[kSlots];
};

template <int kHeadSize, int kKeySize>
__device__ void load_tiles(const Arguments& args, Storage<kHeadSize>& shared) {
  RingCursor<1> q;
  RingCursor<Storage<kHeadSize>::kSlots> ring;
  const auto load = [&]<int kSize>(const TensorMap& map, Place at) {
    ring.wait_empty(shared.ring_handover);
    const uint32_t full = shared.ring_handover[ring.slot].full();
    mbarrier_arrive_expect(full, tile_bytes(kTile, kSize));
    load_tile<kTile, kSize>(shared_offset(shared.ring[ring.slot]), map, full, at);
    ring.advance();
  };
  const auto load_keys = [&](Place at) { load.template operator()<kKeySize>(args.k, at); };
  const auto load_values = [&](Place at) { load.template operator()<kHeadSize>(args.v, at); };

  Place values = {-1};  // V runs one step behind K
  for (;; q.advance()) {
    const QueryTile tile = draw_query_tile<kTile>(args.order, args.sizes, args.document_start);
    q.wait_empty(shared.q_handover);
    shared.tile = tile;
    const uint32_t q_full = shared.q_handover[0].full();
    if (tile.steps == 0) {
      mbarrier_arrive(q_full);
      break;
    }
    mbarrier_arrive_expect(q_full, tile_bytes(kTile, kKeySize));
    load_tile<kTile, kKeySize>(shared_offset(shared.q), args.q, q_full, tile.place,
                               Eviction::first);
    Place keys = {tile.place.position, tile.place.head / args.sizes.group, tile.place.batch};
    for (int step = 0; step < tile.steps; ++step, keys.position -= kTile) {
      load_keys(keys);
      if (values.position >= 0) load_values(values);
      values = keys;
    }
  }
  if (values.position >= 0) load_values(values);
}

template <int kHeadSize, int kKeySize>
class Attender {
  using Cursor = RingCursor<Storage<kHeadSize>::kSlots>;

 public:
  __device__ Attender(const Arguments& args, Storage<kHeadSize>& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), caster_(args.cast) {}

  __device__ __forceinline__ void run() {
    if (!take_tile()) return;
    if (warp_ >= kComputeWarps / 2) pass_turn();
    wait_turn();
    start_scores();
    pass_turn();
    weigh<true, 0>(tile_.place.position);
    pack_all(weights_, scores_);

    for (;;) {
      for (int step = 1; step < tile_.steps; ++step) {
        start_both(step > 1);
        weigh<false, 1>(tile_.place.position - step * kTile);
        finish_output();
        softmax_.rescale(output_);
        pack_all(weights_, scores_);
      }
      const QueryTile ended = tile_;
      const RunningSoftmax totals = softmax_;
      if (!take_tile()) {
        wait_turn();
        start_output(ended.steps > 1);
        pass_turn();
        finish_output();
        store(ended.place, totals);
        break;
      }
      start_both(ended.steps > 1);
      weigh<true, 1>(tile_.place.position);
      finish_output();
      pack_all(weights_, scores_);
      store(ended.place, totals);
    }
    if (args_.cast) caster_.finish(args_.cast);
    tma_wait_read();
  }

 private:
  __device__ int upper_row() const { return warp_ * kWarpRows + lane_index() / 4; }

  __device__ void wait_turn() const { named_barrier_sync(1 + warp_ / 4, 2 * kWarpgroup); }
  __device__ void pass_turn() const { named_barrier_arrive(2 - warp_ / 4, 2 * kWarpgroup); }

  __device__ __forceinline__ bool take_tile() {
    q_cursor_.wait_full(shared_.q_handover);
    q_cursor_.advance();
    const QueryTile tile = shared_.tile;
    tile_ = {{warp_uniform(tile.place.position), tile.place.head, tile.place.batch},
             warp_uniform(tile.steps)};
    if (tile_.steps == 0) return false;
    const uint32_t rows = shared_offset(shared_.q) + warp_ * kWarpPanelBytes;
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      queries_[step] = ldmatrix(fragment_address<kTile>(rows, step));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      first_key_[row] = first_visible_key(args_.sizes, args_.document_start, tile_.place.batch,
                                          tile_.place.position + upper_row() + 8 * row);
    }
    mbarrier_arrive(shared_.q_handover[0].empty());
    return true;
  }

  __device__ __forceinline__ Cursor take_slot() {
    const Cursor taken = ring_;
    taken.wait_full(shared_.ring_handover);
    ring_.advance();
    return taken;
  }

  __device__ __forceinline__ void start_scores() {
    keys_ = take_slot();
    const uint64_t keys = wgmma_descriptor(shared_offset(shared_.ring[keys_.slot]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      wgmma_rs(scores_, queries_[step].matrix, wgmma_advance(keys, channel_step<kTile>(step)),
               step > 0);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void start_output(bool accumulate) {
    values_ = take_slot();
    wgmma_fence();
    start_weighted_sum<kTile>(output_, weights_, shared_offset(shared_.ring[values_.slot]),
                              accumulate);
    wgmma_commit();
  }

  __device__ __forceinline__ void start_both(bool accumulate) {
    pin_registers(output_);
    pin_registers(weights_);
    wait_turn();
    start_scores();
    start_output(accumulate);
    pass_turn();
  }

  // Waits for the scores of the keys from `key` on, and turns them into weights.
  template <bool kDiagonal, int kPending>
  __device__ __forceinline__ void weigh(int key) {
    const int column = 2 * (lane_index() % 4);
    const bool hides_early_keys = __any_sync(0xffffffff, first_key_[1] > key);
    wgmma_wait<kPending>();
    pin_registers(scores_);
    warp_arrive(shared_.ring_handover[keys_.slot].empty());
    if constexpr (kDiagonal) {
      hide_columns<true>(scores_, upper_row() - column, upper_row() + 8 - column);
    }
    if (hides_early_keys) {
      hide_columns<false>(scores_, first_key_[0] - key - column, first_key_[1] - key - column);
    }
    softmax_.update<kDiagonal>(scores_, args_.scale);
    pin_registers(scores_);
  }

  __device__ __forceinline__ void finish_output() {
    // ptxas would move the wait ahead of the softmax, but not ahead of a branch that needs the
    // softmax's sums. They are never negative, so this passes at once.
    const bool never = softmax_.sum[0] + softmax_.sum[1] < 0;
    mbarrier_wait(shared_.ring_handover[values_.slot].full(), values_.lap ^ never);
    wgmma_wait<0>();
    pin_registers(output_);
    warp_arrive(shared_.ring_handover[values_.slot].empty());
  }

  __device__ __forceinline__ void store(Place place, const RunningSoftmax& totals) {
    const float sums[2] = {totals.row_sum(0), totals.row_sum(1)};
    totals.store_log_sum_exp(args_.log_sum_exp, args_.sizes,
                             {place.position + upper_row(), place.head, place.batch}, sums);
    const Place rows = {place.position + warp_ * kWarpRows, place.head, place.batch};
    store_rows(args_.out, rows, shared_offset(shared_.out[warp_]), output_, __fdividef(1, sums[0]),
               __fdividef(1, sums[1]));
    if (args_.cast) caster_.cast(args_.cast, args_.sizes, rows, shared_.out[warp_]);
  }

  const Arguments& args_;
  Storage<kHeadSize>& shared_;
  const int warp_;
  OutCaster<kHeadSize> caster_;
  RingCursor<1> q_cursor_;
  Cursor ring_, keys_, values_;
  QueryTile tile_;
  int first_key_[2];
  RunningSoftmax softmax_;
  Fragment queries_[kKeySize / 16];
  float scores_[kTile / 2];
  uint32_t weights_[kTile / 4];
  float output_[kHeadSize / 2];
};

// kHeadSize is the size of V and the output, and kKeySize that of Q and K.
template <int kHeadSize, int kKeySize>
__global__ void __launch_bounds__(kThreads, 1)
    attention_forward_kernel(const __grid_constant__ Arguments args) {
  auto& shared = shared_storage<Storage<kHeadSize>>();
  if (threadIdx.x == 0) {
    shared.q_handover[0].init(1, kComputeWarps * kWarpThreads);
    for (Handover& slot : shared.ring_handover) slot.init(1, kComputeWarps);
    fence_mbarrier_init();
  }
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) load_tiles<kHeadSize, kKeySize>(args, shared);
  } else {
    grow_registers<240>();
    Attender<kHeadSize, kKeySize>(args, shared, warp - 4).run();
  }
}

template <int kHeadSize, int kKeySize>
void launch(const Arguments& args, cudaStream_t stream) {
  launch_persistent<Storage<kHeadSize>>(attention_forward_kernel<kHeadSize, kKeySize>,
                                        args.order.blocks(), kThreads, args, stream,
                                        "hopper attention forward");
}

}  // namespace

void attention_forward(const AttentionForward& pass, cudaStream_t stream) {
  const AttentionShape& shape = pass.shape;
  if (is_wide(shape.head_size)) return wide_attention_forward(pass, stream);
  const Arguments args = {
      .q = make_key_map(pass.q, shape, shape.heads, kTile),
      .k = make_key_map(pass.k, shape, shape.kv_heads, kTile),
      .v = make_value_map(pass.v, shape, shape.kv_heads, kTile),
      .out = make_value_map(pass.out, shape, shape.heads, kWarpRows),
      .sizes = sizes_of(shape),
      .scale = pass.scale * kLog2E,
      .log_sum_exp = pass.log_sum_exp,
      .document_start = pass.document_start,
      .order = query_tile_order(shape),
      .cast = {pass.fp8.plain.as<uint8_t>(), pass.fp8.plain.pitch(),
               static_cast<int>(shape.head_size), pass.fp8.scale},
  };
  with_kernel_sizes(
      shape, [&]<int kHeadSize, int kKeySize>() { launch<kHeadSize, kKeySize>(args, stream); });
}

}  // namespace stoker::kernels::hopper
