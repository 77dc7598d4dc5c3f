#pragma once

#include "kernels/sm90/attention/backward_ending.cuh"
#include "kernels/sm90/attention/backward_scores.cuh"

namespace stoker::kernels::hopper {

// One warp of the two warpgroups that own 64 keys each. Scores are transposed here, a row for each
// key, so that the weights and their gradients feed the next products straight from registers.
template <int kHeadSize, int kKeySize, typename Ending>
class KeyGradients {
  using Storage = BackwardStorage<kHeadSize>;
  static constexpr int kRows = Storage::kRows;
  using Statistics = QueryStatistics<kRows>;

 public:
  __device__ KeyGradients(const BackwardArguments& args, Storage& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_tile([&](const KeyTile& tile, uint32_t place) {
      const int key = warp_uniform(tile.key);
      keys_ = shared_.k[place];
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; ++i) d_v_[i] = 0;
#pragma unroll
      for (int i = 0; i < kKeySize / 2; ++i) d_k_[i] = 0;
      mbarrier_wait(shared_offset(&shared_.v_full), place);
      args_.plan.for_each_step<kRows>(key, [&](int query, int head) {
        step(key, query);
        if (query != key || head != args_.plan.sizes.group - 1) leave_stage();
      });

      // The results leave through the last step's stage, which only the next tile's second needs.
      const Place at = {key + warp_ * kWarpRows, tile.kv_head, tile.batch};
      if constexpr (!Ending::kTakesKeys && !Ending::kTakesValues) {
        finish_plain(at);
      } else {
        finish_with_ending(at);
      }
      stage_.advance();
      holds_old_stage_ = true;
    });
    tma_wait_read();
  }

 private:
  __device__ unsigned char* staging_memory() const { return shared_.staging(stage_.slot, warp_); }

  // After this, no product reads the last step's stage.
  static __device__ void wait_for_other_warps() { named_barrier_sync(1, 2 * kWarpgroup); }

  __device__ __forceinline__ void leave_stage() {
    warp_arrive(shared_.query_handover[stage_.slot].empty());
    stage_.advance();
  }

  // Waiting for TMA to read takes as long as waiting for it to write, so the stage with the last
  // tile's results is left under the next tile's first products.
  __device__ __forceinline__ void leave_old_stage() {
    if (!holds_old_stage_) return;
    tma_wait_read();
    warp_arrive(shared_.query_handover[stage_.slot ^ 1].empty());
    holds_old_stage_ = false;
  }

  __device__ __forceinline__ void finish_plain(Place at) {
    const uint32_t staging = shared_offset(staging_memory());
    constexpr int kBeside = kHeadSize == 64 ? 1 : 0;  // there is room for both
    wait_for_other_warps();
    store_rows(args_.d_v, at, staging, d_v_, 1, 1);
    store_rows<kBeside>(args_.d_k, at, staging + kBeside * kWarpPanelBytes, d_k_, args_.scale,
                        args_.scale);
  }

  // An ending starts its loads, and only then asks for its rows.
  __device__ __forceinline__ void finish_with_ending(Place at) {
    const uint32_t staging = shared_offset(staging_memory());
    const StagedRows staged = {staging_memory(), kWarpPanelBytes};
    if constexpr (Ending::kTakesKeys) {
      const StagedRows keys = {keys_ + warp_ * kWarpPanelBytes, kKeyTile * kPanelRowBytes};
      Ending::keys(args_.body, {args_.plan.sizes, at}, keys, [&] {
        wait_for_other_warps();
        stage_results(staging, d_k_, args_.scale, args_.scale);
        return staged;
      });
    } else {
      wait_for_other_warps();
      store_rows(args_.d_k, at, staging, d_k_, args_.scale, args_.scale);
    }
    if constexpr (Ending::kTakesValues) {
      Ending::values(args_.body, {args_.plan.sizes, at}, staged, [&] {
        stage_results(staging, d_v_, 1, 1);
        return staged;
      });
    } else {
      store_rows(args_.d_v, at, staging, d_v_, 1, 1);
    }
  }

  __device__ __forceinline__ void step(int tile_key, int query) {
    const int key = tile_key + warp_ / 4 * 64;  // the warpgroup's first
    const Statistics& statistics = shared_.statistics[stage_.slot];
    stage_.wait_full(shared_.query_handover);
    if (key < query + kRows && key + 63 >= query - args_.plan.sizes.window) {
      accumulate(statistics, tile_key + warp_ * kWarpRows, query);
    } else {
      leave_old_stage();
      const uint32_t zeros[kRows / 4] = {};
      hand_over(zeros);
    }
  }

  __device__ __forceinline__ void accumulate(const Statistics& statistics, int key, int query) {
    const uint32_t q = shared_offset(shared_.q[stage_.slot]);
    const uint32_t d_out = shared_offset(shared_.d_out[stage_.slot]);
    float scores[kRows / 2];
    wgmma_fence();
    start_dot_products<kKeySize>(scores, shared_offset(keys_), q);
    const bool on_edge = is_on_edge(statistics, key, query);
    wgmma_wait<0>();
    pin_registers(scores);
    if (on_edge) hide_unseen_keys(scores, statistics, key + lane_index() / 4, query);
    uint32_t weights[kRows / 4];
    pack_weights(weights, scores, statistics, args_.log2_scale);
    pin_registers(weights);

    float d_weights[kRows / 2];
    wgmma_fence();
    start_dot_products<kHeadSize>(d_weights, shared_offset(shared_.v), d_out);
    start_weighted_sum<kRows>(d_v_, weights, d_out, true);
    wgmma_commit();
    leave_old_stage();
    wgmma_wait<1>();
    pin_registers(d_weights);
    uint32_t gradients[kRows / 4];
    pack_score_gradients(gradients, weights, d_weights, statistics);
    pin_registers(gradients);

    wgmma_fence();
    start_weighted_sum<kRows>(d_k_, gradients, q, true);
    wgmma_commit();
    hand_over(gradients);
    wgmma_wait<0>();
    pin_registers(d_v_);
    pin_registers(d_k_);
  }

  // Starts the products of this warpgroup's rows of a key tile with every row of a query tile.
  template <int kChannels>
  __device__ __forceinline__ void start_dot_products(float (&d)[kRows / 2], uint32_t key_tile,
                                                     uint32_t query_tile) const {
    const uint64_t a = wgmma_descriptor(key_tile + warp_ / 4 * 64 * kPanelRowBytes);
    const uint64_t b = wgmma_descriptor(query_tile);
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      wgmma_ss(d, wgmma_advance(a, channel_step<kKeyTile>(step)),
               wgmma_advance(b, channel_step<kRows>(step)), step > 0);
    }
    wgmma_commit();
  }

  // Gives the scores' gradients to the warpgroup that computes dQ.
  __device__ __forceinline__ void hand_over(const uint32_t (&gradients)[kRows / 4]) {
    stage_.wait_empty(shared_.d_scores_handover);
    stage_rows<kKeyTile>(shared_offset(shared_.d_scores[stage_.slot]) + warp_ * kWarpPanelBytes,
                         gradients);
    warp_arrive(shared_.d_scores_handover[stage_.slot].full());
  }

  const BackwardArguments& args_;
  Storage& shared_;
  const int warp_;
  RingCursor<2> stage_;
  bool holds_old_stage_ = false;
  const unsigned char* keys_;
  float d_k_[kKeySize / 2];
  float d_v_[kHeadSize / 2];
};

}  // namespace stoker::kernels::hopper
