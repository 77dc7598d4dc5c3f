#pragma once

#include "kernels/sm90/attention/backward_keys.cuh"
#include "kernels/sm90/attention/backward_queries.cuh"

// Attention's backward pass. A persistent block takes tiles of 128 keys, and each step meets one
// tile of queries: 128 at head size 64, and otherwise 64. backward_plan.cuh gives the order.
//   warpgroup 0:      one warp draws tiles and loads them with TMA; two carry dQ to global memory,
//                     and one tells other blocks when that has arrived
//   warpgroup 1:      dQ, from the scores' gradients in shared memory
//   warpgroups 2, 3:  64 keys each: scores, their gradients, and dK and dV, which stay in registers
//                     through all the heads of a group
// The three that multiply meet only at double buffers, so each one's arithmetic runs under the
// others' products. The bandwidth of shared memory bounds a step.
namespace stoker::kernels::hopper {

inline constexpr int kBackwardThreads = 4 * kWarpgroup;

template <int kChannels>
__device__ __forceinline__ void load_key_tile(unsigned char* to, const TensorMap& map,
                                              uint32_t full, Place at) {
  mbarrier_arrive_expect(full, tile_bytes(kKeyTile, kChannels));
  load_tile<kKeyTile, kChannels>(shared_offset(to), map, full, at, Eviction::first);
}

// Run by one whole warp, so that its state can live in uniform registers.
template <int kHeadSize, int kKeySize, typename Ending>
__device__ __forceinline__ void load_tiles(const BackwardArguments& args,
                                           BackwardStorage<kHeadSize>& shared) {
  using Storage = BackwardStorage<kHeadSize>;
  constexpr int kRows = Storage::kRows;
  using Statistics = QueryStatistics<kRows>;
  const BackwardPlan& plan = args.plan;
  RingCursor<2> stage;
  for (RingCursor<2> drawn;; drawn.advance()) {
    drawn.wait_empty(shared.tile_handover);
    if (elect_one()) shared.tile[drawn.slot] = plan.draw(args.ticket_counter);
    __syncwarp();
    const KeyTile& tile = shared.tile[drawn.slot];
    const uint32_t tile_full = shared.tile_handover[drawn.slot].full();
    if (warp_uniform(tile.unit) < 0) {
      if (elect_one()) mbarrier_arrive(tile_full);
      return;
    }
    const Place keys = {warp_uniform(tile.key), warp_uniform(tile.kv_head),
                        warp_uniform(tile.batch)};
    if (elect_one()) {
      load_key_tile<kKeySize>(shared.k[drawn.slot], args.k, tile_full, keys);
      prefetch_tile<kHeadSize>(args.v, keys);
    }

    bool has_values = false;
    plan.for_each_step<kRows>(keys.position, [&](int query, int group_head) {
      const Place at = {query, keys.head * plan.sizes.group + group_head, keys.batch};
      const int index = (at.batch * plan.sizes.heads + at.head) * plan.query_tiles + query / kRows;
      stage.wait_empty(shared.query_handover);
      if (elect_one()) {
        const uint32_t full = shared.query_handover[stage.slot].full();
        mbarrier_arrive_expect(
            full, tile_bytes(kRows, kKeySize) + Storage::kQueryBytes + sizeof(Statistics));
        // On the diagonal, no later block reads these queries.
        const Eviction hint = query < keys.position + kKeyTile ? Eviction::first : Eviction::normal;
        load_tile<kRows, kKeySize>(shared_offset(shared.q[stage.slot]), args.q, full, at, hint);
        load_tile<kRows, kHeadSize>(shared_offset(shared.d_out[stage.slot]), args.d_out, full, at,
                                    hint);
        load_item<sizeof(Statistics)>(shared_offset(&shared.statistics[stage.slot]),
                                      args.statistics, full, index);
      }
      // Two stages hide a trip to L2 but not one to DRAM, which a query tile's first reader takes.
      const int next = query - kRows;
      if (next >= keys.position && plan.first_contributor(next) == keys.position && elect_one()) {
        prefetch_tile<kKeySize>(args.q, {next, at.head, at.batch});
        prefetch_tile<kHeadSize>(args.d_out, {next, at.head, at.batch});
        prefetch_item<sizeof(Statistics)>(args.statistics, index - 1);
      }
      if (Ending::kPrefetches && query < keys.position + kKeyTile) {
#pragma unroll 1
        for (int row = query + lane_index(); row < query + kRows; row += kWarpThreads) {
          Ending::prefetch_rows(args.body, token_of(plan.sizes, at.batch, row), at.head, keys.head);
        }
      }
      if (!has_values) {
        // The step before this one was the old tile's last. It is done with V once it has handed
        // over the scores' gradients.
        mbarrier_wait(shared.d_scores_handover[stage.slot ^ 1].full(), stage.lap ^ stage.slot ^ 1);
        if (elect_one()) {
          load_key_tile<kHeadSize>(shared.v, args.v, shared_offset(&shared.v_full), keys);
        }
        has_values = true;
      }
      stage.advance();
    });
  }
}

// kHeadSize is the size of V and dO, and kKeySize that of Q and K.
template <int kHeadSize, typename Ending, int kKeySize = kHeadSize>
__device__ __forceinline__ void run_backward(const BackwardArguments& args) {
  using Storage = BackwardStorage<kHeadSize>;
  constexpr int kCarriers = used_halves(kHeadSize, kKeySize);
  auto& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) {
      shared.tile_handover[i].init(1, (Storage::kKeyWarps + 4 + kCarriers) * kWarpThreads);
      shared.query_handover[i].init(1, Storage::kKeyWarps);
      shared.d_scores_handover[i].init(Storage::kKeyWarps, 4);
      shared.d_q_handover[i].init(4, 1);
    }
    mbarrier_init(shared_offset(&shared.v_full), 1);
    shared.mailbox.init(kCarriers);
    fence_mbarrier_init();
  }
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<32>();
    if (warp == 0) {
      load_tiles<kHeadSize, kKeySize, Ending>(args, shared);
    } else if (warp <= kCarriers) {
      carry_query_gradients<kHeadSize, Ending>(args, shared, warp - 1);
    } else if (kCarriers == kHalves || warp == 3) {
      shared.mailbox.deliver(args.turns);
    }
  } else if (warp < 8) {
    shrink_registers<64>();
    compute_query_gradients<kHeadSize, kKeySize, Ending>(args, shared, warp - 4);
  } else {
    grow_registers<208>();
    KeyGradients<kHeadSize, kKeySize, Ending>(args, shared, warp - 8).run();
  }
}

}  // namespace stoker::kernels::hopper
