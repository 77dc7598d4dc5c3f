#pragma once

#include "kernels/sm90/gemm/side_inputs.cuh"
#include "kernels/sm90/gemm/sums.cuh"

// The forward and input-gradient matmul, around a generated epilogue (codegen/epilogue.h).
//
// Blocks are persistent, and tiles are 128 by 128. One warpgroup loads. The two others each own
// whole tiles and take turns at the tensor cores, so one's epilogue runs during the other's main
// loop. The card's power limit bounds it, or DRAM when k is short.
//
// In FP8 a short k would leave it bound by L2 instead. So where b's whole tile fits in shared
// memory, a block loads that once and stays in its column of tiles.
namespace stoker::kernels::sm90 {

template <typename Epilogue>
struct FusedKernel {
  using Ring = StageRing<kTileRows, kTileColumns, kStages>;
  static constexpr ptx::Major kBMajor = Epilogue::kBMajor;
  static constexpr int kElementBytes = size_of(Epilogue::kType);
  // With two products, a tile holds 64 columns of each.
  static constexpr bool kHalves = Epilogue::kProducts == 2;
  static constexpr int kOutColumns = kTileColumns / Epilogue::kProducts;
  static_assert(Ring::kEnd + kConsumerWarps * kWarpBytes <= kSharedBytes);

  __device__ static uint32_t side_barriers(int warp) {
    return shared_base() + Ring::kBarriersEnd + warp * kMostSideSlots * 8;
  }

  __device__ __forceinline__ static void run(const GemmArguments& args) {
    init();
    run_roles([&] { produce(args); }, [&](int consumer) { consume(args, consumer); });
  }

  __device__ __forceinline__ static void init() {
    if (threadIdx.x == 0) Ring::init(kConsumerWarps / 2);
    if (threadIdx.x < kConsumerWarps * kMostSideSlots) {
      ptx::mbarrier_init(side_barriers(0) + 8 * threadIdx.x, 1);
    }
  }

  __device__ static bool keeps_b(const GemmArguments& args) {
    return Epilogue::kMayKeepB && args.order.is_side_by_side();
  }

  __device__ __forceinline__ static void produce_keeping_b(const GemmArguments& args) {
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

  __device__ __forceinline__ static void produce(const GemmArguments& args) {
    if (keeps_b(args)) return produce_keeping_b(args);
    const uint32_t rank = ptx::cluster_rank();
    // With two products, each block of the cluster brings one's panels.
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

  __device__ __forceinline__ static void consume(const GemmArguments& args, int consumer) {
    const int warp = ptx::warp_uniform(threadIdx.x / 32) - 4;
    const uint32_t clusters = gridDim.x / kClusterBlocks;
    Epilogue epilogue(args, WarpMemory{shared_base() + Ring::kEnd, side_barriers(warp), warp});
    Ring ring(Epilogue::kMayKeepB ? args.ring_stages : Divisor(kStages));
    ring.skip(consumer * args.k_stages);

    for (uint32_t pair = blockIdx.x / kClusterBlocks + consumer * clusters;
         pair < args.order.pairs(); pair += 2 * clusters) {
      const TileIndex tile = keeps_b(args) ? args.order.tile_beside(pair, ptx::cluster_rank())
                                           : args.order.tile(pair, ptx::cluster_rank());
      epilogue.start_tile(tile.m * kTileRows + warp % 4 * kBoxRows, tile.n * kOutColumns);
      if (pair >= clusters) ptx::named_barrier_sync(kTurnBarrier + consumer, 2 * kWarpgroupThreads);

      float sums[kTileBlocks][kTileColumns / 2];
      const auto multiply = [&](int stage, bool is_first) {
        ring.wait_until_full();
        multiply_stage(sums, ring.a(), keeps_b(args) ? ring.kept_b(stage) : ring.b(), !is_first);
        ptx::wgmma_wait<1>();
        if (!is_first) ring.release_previous();
        ring.advance();
        if (stage + 1 == args.k_stages && pair + clusters < args.order.pairs()) {
          ptx::named_barrier_arrive(kTurnBarrier + 1 - consumer, 2 * kWarpgroupThreads);
        }
        epilogue.during_stage(stage, is_first);
      };
      // Apart from the loop, ptxas sees that the first stage reads no old sums, and frees those.
      multiply(0, true);
#pragma unroll 1
      for (int stage = 1; stage < args.k_stages; ++stage) multiply(stage, false);
      ptx::wgmma_wait();
#pragma unroll
      for (auto& block : sums) ptx::pin_registers(block);
      ring.release_previous();
      ring.skip(args.k_stages);
      epilogue.finish_tile(sums);
    }
    epilogue.finish();
  }

  __device__ __forceinline__ static void multiply_stage(
      float (&sums)[kTileBlocks][kTileColumns / 2], uint32_t a_stage, uint32_t b_stage,
      bool accumulate) {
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
        if constexpr (is_fp8(Epilogue::kType)) {
          ptx::wgmma_fp8_ss<Epilogue::kType, DType::e4m3>(sums[block], a, b,
                                                          accumulate || step > 0);
        } else {
          ptx::wgmma_ss<ptx::Major::k, kBMajor>(sums[block], a, b, accumulate || step > 0);
        }
      }
    }
    ptx::wgmma_commit();
  }
};

}  // namespace stoker::kernels::sm90
