// dQ for heads over 128. It computes the scores and the weights' gradients again, and so needs no
// sum across blocks. A persistent block takes tiles of 128 queries and walks each one's keys 64 at
// a time (wide_walk.cuh).
//   warpgroup 0:      one thread draws tiles and loads Q, dO, K and V with TMA
//   warpgroups 1, 2:  64 queries each, with dQ in registers
// A step takes the weights while their gradients' product runs. Two of its three products read both
// operands from shared memory, whose bandwidth bounds them.
#include "kernels/sm90/attention/passes.h"
#include "kernels/sm90/attention/wide_walk.cuh"

namespace stoker::kernels::hopper {
namespace {

struct WideQueryArguments {
  WalkArguments<2> walk;
  WideResult d_q;
  const WideStatistics* statistics;  // of (batch, head, 64 queries)
  float scale;
};

// V is needed for only one product, so it can do with one slot.
template <int kHeadSize>
using WideQueryStorage = WalkStorage<kHeadSize, 2, kHeadSize == 192 ? 3 : 1>;

// What a thread needs to know of its two queries. Those past the end, whose dQ is not written, take
// the last one's values.
struct RowStatistics {
  float log2_sum[2], delta[2];

  __device__ __forceinline__ RowStatistics(const WideQueryArguments& args, Place upper) {
    const Sizes& sizes = args.walk.sizes;
    const WideStatistics* tiles = args.statistics + (upper.batch * sizes.heads + upper.head) *
                                                        ceil_div(sizes.length, kWideRows);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t query = min(upper.position + 8 * row, sizes.length - 1);
      log2_sum[row] = tiles[query / kWideRows].log2_sum[query % kWideRows];
      delta[row] = tiles[query / kWideRows].delta[query % kWideRows];
    }
  }
};

template <int kHeadSize>
__device__ __forceinline__ void sum_query_gradients(const WideQueryArguments& args,
                                                    WideQueryStorage<kHeadSize>& shared, int warp) {
  constexpr int kHeld = kHeadSize == 192 ? 80 : 16;
  constexpr int kCount = kWideRows / 2;
  Walk walk(shared, warp);
  while (walk.take_tile(args.walk.sizes, args.walk.document_start)) {
    const RowStatistics rows(args, {walk.query(0), walk.rows.head, walk.rows.batch});
    const ResidentRows<kHeadSize, kQueryTile, kHeld> queries(shared.resident[0], warp);
    const ResidentRows<kHeadSize, kQueryTile, kHeld> d_out(shared.resident[1], warp);
    float d_q[kHeadSize / 2] = {};
    for (;; walk.step_back()) {
      float weights[kCount], d_weights[kCount];
      const uint32_t keys = walk.keys.wait();
      queries.start_dot_products(weights, keys);
      d_out.start_dot_products(d_weights, walk.values.wait());
      wgmma_wait<1>();
      pin_registers(weights);
      if (walk.is_on_diagonal()) walk.hide_later_keys(weights);
      walk.hide_early_keys(weights);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        weights[i] = fast_exp2(fmaf(weights[i], args.walk.log2_scale, -rows.log2_sum[i / 2 % 2]));
      }
      pin_registers(weights);
      walk.values.wait_again_after(weights[kCount - 1]);
      wgmma_wait<0>();
      pin_registers(d_weights);
      walk.values.release();
      walk.release_resident_if_last();

#pragma unroll
      for (int i = 0; i < kCount; ++i) weights[i] *= d_weights[i] - rows.delta[i / 2 % 2];
      uint32_t gradients[kCount / 2];
      pack_all(gradients, weights);
      pin_registers(gradients);
      pin_registers(d_q);
      start_adding(d_q, gradients, keys);
      wgmma_wait<0>();
      pin_registers(d_q);
      walk.keys.release();
      if (walk.is_last_step()) break;
    }
    args.d_q.write(walk.rows, d_q, args.scale, args.scale);
  }
}

template <int kHeadSize>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_query_gradients_kernel(const __grid_constant__ WideQueryArguments args) {
  auto& shared = shared_storage<WideQueryStorage<kHeadSize>>();
  run_walks(args.walk, shared,
            [&](int warp) { sum_query_gradients<kHeadSize>(args, shared, warp); });
}

}  // namespace

void wide_query_gradients(const AttentionBackward& pass, const WideStatistics* statistics,
                          cudaStream_t stream) {
  const AttentionShape& shape = pass.forward.shape;
  WideQueryArguments args = {.walk = walk_arguments<2>(pass.forward),
                             .d_q = {pass.d_q, shape, shape.query_size()},
                             .statistics = statistics,
                             .scale = pass.forward.scale};
  args.walk.resident[1] = make_value_map(pass.d_out, shape, shape.heads, kQueryTile);
  with_wide_kernel_size(shape, [&]<int kHeadSize>() {
    launch_persistent<WideQueryStorage<kHeadSize>>(wide_query_gradients_kernel<kHeadSize>,
                                                   args.walk.order.blocks(), kWideThreads, args,
                                                   stream, "hopper attention query gradients");
  });
}

}  // namespace stoker::kernels::hopper
