// Attention's forward pass for heads over 128. A persistent block takes tiles of 128 queries and
// walks each one's keys 64 at a time (wide_walk.cuh).
//   warpgroup 0:      one thread draws tiles and loads Q, K and V with TMA
//   warpgroups 1, 2:  64 queries each, with the weights, the output and part of Q in registers
// A step starts the next scores together with the last weights' product with V, and takes the
// softmax while that runs. The tensor cores bound it.
#include "kernels/sm90/attention/passes.h"
#include "kernels/sm90/attention/wide_walk.cuh"

namespace stoker::kernels::hopper {
namespace {

struct WideForwardArguments {
  WalkArguments<1> walk;
  WideResult out;
  float* log_sum_exp;
};

// V is used a step after the K that it is loaded with, so it has a slot more.
template <int kHeadSize>
using WideForwardStorage = WalkStorage<kHeadSize, 1, 3>;

template <int kHeadSize>
__device__ __forceinline__ void attend(const WideForwardArguments& args,
                                       WideForwardStorage<kHeadSize>& shared, int warp) {
  constexpr int kHeld = kHeadSize == 192 ? 192 : 96;
  const Sizes& sizes = args.walk.sizes;
  Walk walk(shared, warp);
  while (walk.take_tile(sizes, args.walk.document_start)) {
    const ResidentRows<kHeadSize, kQueryTile, kHeld> queries(shared.resident[0], warp);
    RunningSoftmax softmax;
    float scores[kWideRows / 2];
    uint32_t weights[kWideRows / 4];
    float output[kHeadSize / 2] = {};
    const auto take_scores = [&] {
      pin_registers(scores);
      walk.keys.release();
      walk.release_resident_if_last();
      walk.hide_early_keys(scores);
    };
    const auto finish_output = [&] {
      wgmma_wait<0>();
      pin_registers(output);
      walk.values.release();
    };

    queries.start_dot_products(scores, walk.keys.wait());
    wgmma_wait<0>();
    take_scores();
    walk.hide_later_keys(scores);
    softmax.update<true>(scores, args.walk.log2_scale);
    for (;;) {
      pack_all(weights, scores);
      pin_registers(weights);
      pin_registers(output);
      if (walk.is_last_step()) break;
      walk.step_back();
      queries.start_dot_products(scores, walk.keys.wait());
      start_adding(output, weights, walk.values.wait());
      wgmma_wait<1>();
      take_scores();
      softmax.update<false>(scores, args.walk.log2_scale);
      pin_registers(scores);
      walk.values.wait_again_after(softmax.sum[0] + softmax.sum[1]);
      finish_output();
      softmax.rescale(output);
    }
    start_adding(output, weights, walk.values.wait());
    const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
    softmax.store_log_sum_exp(args.log_sum_exp, sizes,
                              {walk.query(0), walk.rows.head, walk.rows.batch}, sums);
    finish_output();
    args.out.write(walk.rows, output, __fdividef(1, sums[0]), __fdividef(1, sums[1]));
  }
}

template <int kHeadSize>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_attention_forward_kernel(const __grid_constant__ WideForwardArguments args) {
  auto& shared = shared_storage<WideForwardStorage<kHeadSize>>();
  run_walks(args.walk, shared, [&](int warp) { attend<kHeadSize>(args, shared, warp); });
}

}  // namespace

void wide_attention_forward(const AttentionForward& pass, cudaStream_t stream) {
  const WideForwardArguments args = {.walk = walk_arguments<1>(pass),
                                     .out = {pass.out, pass.shape, pass.shape.head_size},
                                     .log_sum_exp = pass.log_sum_exp};
  with_wide_kernel_size(pass.shape, [&]<int kHeadSize>() {
    launch_persistent<WideForwardStorage<kHeadSize>>(wide_attention_forward_kernel<kHeadSize>,
                                                     args.walk.order.blocks(), kWideThreads, args,
                                                     stream, "hopper attention forward");
  });
}

}  // namespace stoker::kernels::hopper
