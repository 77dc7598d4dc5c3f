#pragma once

#include "kernels/sm90/attention/backward_ending.cuh"

// The backward pass's dQ: a warpgroup computes each step's part, and two warps carry it away.
namespace stoker::kernels::hopper {

// The halves split the queries at head size 64, and otherwise the channels. Then keys of 64 have
// only the first.
constexpr int used_halves(int head_size, int key_size) {
  return head_size > 64 && key_size == 64 ? 1 : kHalves;
}

// Where a key tile stands among those that add to a query tile's dQ.
struct Contribution {
  bool first, last;

  __device__ Contribution(const BackwardPlan& plan, int key, int query)
      : first(key == plan.first_contributor(query)), last(query < key + kKeyTile) {}
};

// Leaves a warp's 16 x 64 values in `buffer`: as fp32 to be added to the sum, or, from the last
// contributor, as finished bf16 rows. That one finds the others' sum in the buffer.
__device__ __forceinline__ void stage_query_gradient(float (&d_q)[32], float4* buffer,
                                                     Contribution contribution, float scale) {
  float4* mine = buffer + lane_index();
  if (!contribution.last) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mine[32 * i] = {d_q[4 * i], d_q[4 * i + 1], d_q[4 * i + 2], d_q[4 * i + 3]};
    }
    fence_async_shared();
    return;
  }
  uint32_t packed[16];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 sum = contribution.first ? float4{} : mine[32 * i];
    packed[2 * i] = pack_bf16((d_q[4 * i] + sum.x) * scale, (d_q[4 * i + 1] + sum.y) * scale);
    packed[2 * i + 1] =
        pack_bf16((d_q[4 * i + 2] + sum.z) * scale, (d_q[4 * i + 3] + sum.w) * scale);
  }
  __syncwarp();
  stage_rows<kWarpRows>(shared_offset(buffer), packed);
}

// Takes a warp's finished rows through the ending, and gives up the buffer that holds them.
template <typename Ending>
__device__ __forceinline__ void end_queries(const BackwardArguments& args, StagedRows staged,
                                            const Handover& buffer, Place at) {
  __syncwarp();
  if (at.position < args.plan.sizes.length) {
    Ending::queries(args.body, {args.plan.sizes, at}, staged, [&] { return staged; });
  }
  warp_arrive(buffer.full());
}

// Where the halves split the channels, a warp's finished rows of both fit in the second buffer.
// They move there, so that the next step's sum can come into the first meanwhile.
template <typename Storage>
__device__ __forceinline__ StagedRows join_halves(Storage& shared, int warp) {
  constexpr int kPanelItems = kWarpPanelBytes / sizeof(float4);
  float4* rows = shared.d_q[1][warp];
  const uint32_t lane = fresh_lane_index();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPanelItems; i += kWarpThreads) {
    rows[kPanelItems + i + lane] = shared.d_q[0][warp][i + lane];
  }
  fence_async_shared();
  warp_arrive(shared.d_q_handover[0].full());
  return {reinterpret_cast<const unsigned char*>(rows + kPanelItems), -kWarpPanelBytes};
}

template <int kHeadSize, int kKeySize, typename Ending>
__device__ __forceinline__ void compute_query_gradients(const BackwardArguments& args,
                                                        BackwardStorage<kHeadSize>& shared,
                                                        int warp) {
  constexpr int kRows = query_tile_rows(kHeadSize);
  constexpr int kUsedHalves = used_halves(kHeadSize, kKeySize);
  constexpr int kPanelBytes = kKeyTile * kPanelRowBytes;
  RingCursor<2> stage;
  shared.for_each_tile([&](const KeyTile& tile, uint32_t place) {
    const int key = warp_uniform(tile.key);
    args.plan.for_each_step<kRows>(key, [&](int query, int head) {
      const bool ends = Ending::kTakesQueries && Contribution(args.plan, key, query).last;
      [[maybe_unused]] const auto place_of = [&](int row) -> Place {
        return {query + row + warp * kWarpRows, tile.kv_head * args.plan.sizes.group + head,
                tile.batch};
      };
      stage.wait_full(shared.d_scores_handover);
#pragma unroll 1
      for (int half = 0; half < kUsedHalves; ++half) {
        const uint64_t d_scores = wgmma_descriptor(shared_offset(shared.d_scores[stage.slot]) +
                                                   (kHeadSize == 64 ? half * kPanelBytes : 0));
        const uint64_t keys = wgmma_descriptor(shared_offset(shared.k[place]) +
                                               (kHeadSize > 64 ? half * kPanelBytes : 0));
        float d_q[32];
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kKeyTile / 16; ++step) {
          wgmma_ss<Major::mn, Major::mn>(d_q, wgmma_advance(d_scores, step * 16 * kPanelRowBytes),
                                         wgmma_advance(keys, step * 16 * kPanelRowBytes), step > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(d_q);
        if (half == kUsedHalves - 1) warp_arrive(shared.d_scores_handover[stage.slot].empty());

        // The carrier arrives at `empty` before every step, the first included.
        mbarrier_wait(shared.d_q_handover[half].empty(), stage.slot);
        stage_query_gradient(d_q, shared.d_q[half][warp], {args.plan, key, query}, args.scale);
        if (!ends) {
          warp_arrive(shared.d_q_handover[half].full());
        } else if constexpr (Ending::kTakesQueries && kHeadSize == 64) {
          const StagedRows staged = {
              reinterpret_cast<const unsigned char*>(shared.d_q[half][warp])};
          end_queries<Ending>(args, staged, shared.d_q_handover[half], place_of(half * 64));
        }
      }
      if constexpr (Ending::kTakesQueries && kHeadSize > 64) {
        if (ends)
          end_queries<Ending>(args, join_halves(shared, warp), shared.d_q_handover[1], place_of(0));
      }
      stage.advance();
    });
  });
}

// Drops a sum that has been read from L2, which would otherwise write it to DRAM.
__device__ __forceinline__ void discard_sum(float* sum) {
  constexpr int kLineValues = 32;
#pragma unroll
  for (int i = 0; i < kHalfValues; i += kLineValues * kWarpThreads) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + i + kLineValues * fresh_lane_index())
                 : "memory");
  }
  __syncwarp();
}

// One thread moves one half of every step's dQ between shared and global memory. Taking a turn
// and adding are a trip to L2 each, so a step looks for its turn while the last step's addition is
// on its way.
template <int kHeadSize, typename Ending>
__device__ __forceinline__ void carry_query_gradients(const BackwardArguments& args,
                                                      BackwardStorage<kHeadSize>& shared,
                                                      int half) {
  constexpr int kRows = query_tile_rows(kHeadSize);
  constexpr int kBytes = sizeof(shared.d_q[0]);
  const BackwardPlan& plan = args.plan;
  const Handover& handover = shared.d_q_handover[half];
  const uint32_t buffer = shared_offset(shared.d_q[half]);
  uint32_t parity = 0;
  shared.for_each_tile([&](const KeyTile& tile, uint32_t) {
    const int key = warp_uniform(tile.key);
    const int slot = warp_uniform(tile.unit % plan.slots);
    const int earlier_units = warp_uniform(tile.unit / plan.slots);
    // The turn that the last step has yet to give, or 0. A tile ends on the diagonal, owing none.
    int owed_turn = 0;
    int owed_index = 0;
    plan.for_each_step<kRows>(key, [&](int query, int head) {
      const Contribution contribution(plan, key, query);
      const int first_key = plan.first_contributor(query);
      const int contributors = (query - first_key) / kKeyTile + 1;
      const int turn = earlier_units * contributors + (key - first_key) / kKeyTile;
      const int index =
          ((slot * plan.sizes.group + head) * plan.query_tiles + query / kRows) * kHalves + half;
      float* sum = args.sums + int64_t{index} * kHalfValues;
      const bool reads_sum = contribution.last && !contribution.first;
      if (elect_one()) {
        const auto take_turn = [&] {
          fence_async_global();
          if (!reads_sum) return;
          mbarrier_arrive_expect(handover.empty(), kBytes);
          load_item<kBytes>(buffer, args.sums_to_read, handover.empty(), index);
        };
        const bool has_turn = contributors == 1 || load_acquire(args.turns + index) == turn;
        tma_wait_read();
        if (!reads_sum) mbarrier_arrive(handover.empty());
        if (has_turn) take_turn();
        if (owed_turn != 0) {
          tma_wait_written();
          fence_async_global();
          shared.mailbox.post(owed_index, owed_turn);
        }
        if (!has_turn) {
          while (load_acquire(args.turns + index) != turn) {
          }
          take_turn();
        }
        mbarrier_wait(handover.full(), parity);
        if (contribution.last) {
          if constexpr (!Ending::kTakesQueries) {
#pragma unroll 1
            for (int warp = 0; warp < 4; ++warp) {
              tma_store(args.d_q, buffer + warp * kBytes / 4, kHeadSize > 64 ? half * 64 : 0,
                        query + warp * kWarpRows + (kHeadSize == 64 ? half * 64 : 0),
                        tile.kv_head * plan.sizes.group + head, tile.batch);
            }
            tma_commit();
          }
        } else {
          contribution.first ? bulk_store(sum, buffer, kBytes) : bulk_add(sum, buffer, kBytes);
          tma_commit();
        }
      }
      __syncwarp();
      if (reads_sum) {  // the slot's next unit may now overwrite it
        discard_sum(sum);
        if (elect_one()) shared.mailbox.post(index, turn + 1);
      }
      owed_turn = contribution.last ? 0 : turn + 1;
      owed_index = index;
      parity ^= 1;
    });
  });
  if (elect_one()) shared.mailbox.stop_posting();
  tma_wait_read();
}

}  // namespace stoker::kernels::hopper
