#pragma once

#include <type_traits>

#include "kernels/sm90/gemm/epilogue.cuh"
#include "kernels/sm90/gemm/norm_epilogue.cuh"

// The forward and input-gradient matmul, with its epilogue.
//
// Blocks are persistent, and tiles are 128 by 128. One warpgroup loads. The two others each own
// whole tiles and take turns at the tensor cores, so one's epilogue runs during the other's main
// loop. The card's power limit bounds it, or DRAM when k is short.
//
// In FP8 a short k would leave it bound by L2 instead. So where b's whole tile fits in shared
// memory, a block loads that once and stays in its column of tiles.
namespace stoker::kernels::sm90 {

template <Recipe kRecipe>
struct FusedKernel {
  using Ring = StageRing<kTileRows, kTileColumns, kStages>;
  static constexpr ptx::Major kBMajor =
      kRecipe.layout == MatmulLayout::nt ? ptx::Major::k : ptx::Major::mn;
  static constexpr int kElementBytes = size_of(kRecipe.type);
  static constexpr int kOutColumns = kTileColumns / (kRecipe.halves_width() ? 2 : 1);
  static constexpr int kWarpBytes = (kSharedBytes - Ring::kEnd) / kConsumerWarps / 2048 * 2048;
  using TileEpilogue = std::conditional_t<kRecipe.has_norm(), NormEpilogue<kRecipe, kWarpBytes>,
                                          Epilogue<kRecipe, kWarpBytes>>;

  __device__ static uint32_t side_barriers(int warp) {
    return shared_base() + Ring::kBarriersEnd + warp * kMostSideSlots * 8;
  }

  __device__ static void init() {
    if (threadIdx.x == 0) Ring::init(kConsumerWarps / 2);
    if (kRecipe.side_inputs() > 0 && threadIdx.x < kConsumerWarps * kMostSideSlots) {
      ptx::mbarrier_init(side_barriers(0) + 8 * threadIdx.x, 1);
    }
  }

  __device__ static bool keeps_b(const FusedArguments& args) {
    return kRecipe.may_keep_b() && args.order.is_side_by_side();
  }

  __device__ static void produce_keeping_b(const FusedArguments& args) {
    constexpr bool kHalves = kRecipe.halves_width();
    Ring ring(args.ring_stages);
    const uint32_t first = blockIdx.x / kClusterBlocks;
    for (uint32_t pair = first; pair < args.order.pairs(); pair += gridDim.x / kClusterBlocks) {
      const TileIndex tile = args.order.tile_beside(pair, ptx::cluster_rank());
#pragma unroll 1
      for (int stage = 0; stage < args.k_stages; ++stage) {
        const int k = stage * (kRowBytes / kElementBytes);
        ring.fill_a(args.a, tile.m * kTileRows, k, pair == first, [&](uint32_t barrier) {
#pragma unroll
          for (int panel = 0; panel < kTileColumns / kPanelRows; ++panel) {
            ptx::tma_load(ring.kept_b(stage) + panel * kPanelBytes, args.b[kHalves ? panel : 0],
                          barrier, k, tile.n * kOutColumns + (kHalves ? 0 : panel * kPanelRows));
          }
        });
      }
    }
  }

  __device__ static void produce(const FusedArguments& args) {
    if (keeps_b(args)) return produce_keeping_b(args);
    const uint32_t rank = ptx::cluster_rank();
    // With SwiGLU one block brings the gate's panels and the other brings the up half's.
    constexpr bool kHalves = kRecipe.halves_width();
    const TensorMap& b = args.b[kHalves ? rank : 0];
    Ring ring;
    for (uint32_t pair = blockIdx.x / kClusterBlocks; pair < args.order.pairs();
         pair += gridDim.x / kClusterBlocks) {
      const TileIndex tile = args.order.tile(pair, rank);
      const int column = tile.n * kOutColumns + (kHalves ? 0 : rank * kPanelRows);
#pragma unroll 1
      for (int stage = 0; stage < args.k_stages; ++stage) {
        ring.template fill<ptx::Major::k, kBMajor>(args.a, b, tile.m * kTileRows, column,
                                                   kHalves ? kPanelRows : 2 * kPanelRows,
                                                   stage * (kRowBytes / kElementBytes));
      }
    }
  }

  __device__ static void consume(const FusedArguments& args, int consumer) {
    const int warp = ptx::warp_uniform(threadIdx.x / 32) - 4;
    const uint32_t clusters = gridDim.x / kClusterBlocks;
    TileEpilogue epilogue(args, {shared_base() + Ring::kEnd, side_barriers(warp), warp});
    Ring ring(kRecipe.may_keep_b() ? args.ring_stages : Divisor(kStages));
    ring.skip(consumer * args.k_stages);

    for (uint32_t pair = blockIdx.x / kClusterBlocks + consumer * clusters;
         pair < args.order.pairs(); pair += 2 * clusters) {
      const TileIndex tile = keeps_b(args) ? args.order.tile_beside(pair, ptx::cluster_rank())
                                           : args.order.tile(pair, ptx::cluster_rank());
      epilogue.start_tile(tile.m * kTileRows + warp % 4 * kBoxRows, tile.n * kOutColumns);
      if (pair >= clusters) ptx::named_barrier_sync(kTurnBarrier + consumer, 2 * kWarpgroupThreads);

      float sums[kTileBlocks][kTileColumns / 2];
#pragma unroll 1
      for (int stage = 0; stage < args.k_stages; ++stage) {
        ring.wait_until_full();
        multiply_stage(sums, ring.a(), keeps_b(args) ? ring.kept_b(stage) : ring.b(), stage > 0);
        ptx::wgmma_wait<1>();
        if (stage > 0) ring.release_previous();
        ring.advance();
        if (stage + 1 == args.k_stages && pair + clusters < args.order.pairs()) {
          ptx::named_barrier_arrive(kTurnBarrier + 1 - consumer, 2 * kWarpgroupThreads);
        }
        epilogue.during_stage(stage);
      }
      ptx::wgmma_wait();
#pragma unroll
      for (auto& block : sums) ptx::pin_registers(block);
      ring.release_previous();
      ring.skip(args.k_stages);
      epilogue.finish_tile(sums);
    }
    epilogue.finish();
  }

  __device__ static void multiply_stage(float (&sums)[kTileBlocks][kTileColumns / 2],
                                        uint32_t a_stage, uint32_t b_stage, bool accumulate) {
    constexpr bool kByRows = kBMajor == ptx::Major::k;
    const uint64_t a_tile = ptx::wgmma_descriptor(a_stage);
    const uint64_t b_tile = ptx::wgmma_descriptor(b_stage, kByRows ? 16 : kPanelBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRowBytes / kStepBytes; ++step) {
      const uint64_t b = ptx::wgmma_advance(b_tile, step * (kByRows ? kStepBytes : 16 * kRowBytes));
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        const uint64_t a = ptx::wgmma_advance(a_tile, block * kPanelBytes + step * kStepBytes);
        if constexpr (is_fp8(kRecipe.type)) {
          ptx::wgmma_fp8_ss<kRecipe.type, DType::e4m3>(sums[block], a, b, accumulate || step > 0);
        } else {
          ptx::wgmma_ss<ptx::Major::k, kBMajor>(sums[block], a, b, accumulate || step > 0);
        }
      }
    }
    ptx::wgmma_commit();
  }
};

// nvcc cannot launch a kernel whose template arguments are structs, hence the index.
template <int kRecipe>
__global__ __cluster_dims__(kClusterBlocks)
    __launch_bounds__(kBlockThreads,
                      1) void fused_matmul(const __grid_constant__ FusedArguments args) {
  using Kernel = FusedKernel<kRecipes[kRecipe]>;
  Kernel::init();
  run_roles([&] { Kernel::produce(args); }, [&](int consumer) { Kernel::consume(args, consumer); });
}

template <int kRecipe>
void launch_fused(const Gemm& gemm, cudaStream_t stream) {
  const FusedArguments args = fused_arguments(gemm, kRecipes[kRecipe]);
  launch_persistent(fused_matmul<kRecipe>, args, prepare_launch(gemm, args.order, stream), stream);
}

// Compiles the listed recipes of one family, and returns the kernel for `recipe`.
template <Family kFamily, int kIndex = 0>
Launcher find_listed(const Recipe& recipe) {
  if constexpr (kIndex == std::size(kRecipes)) {
    return nullptr;
  } else {
    if constexpr (kRecipes[kIndex].family() == kFamily) {
      if (recipe == kRecipes[kIndex]) return launch_fused<kIndex>;
    }
    return find_listed<kFamily, kIndex + 1>(recipe);
  }
}

}  // namespace stoker::kernels::sm90
