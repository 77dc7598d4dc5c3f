#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma_fp8.cuh"
#include "kernels/sm90/gemm/tiles.h"

// What both matmul kernels share: a block of one producer and two consumer warpgroups, and the ring
// of shared-memory stages between them. The two blocks of a cluster work on tiles one above the
// other, so each loads half of b and multicasts it. Where a block keeps b, the tiles lie side by
// side, and it is a that they share.
namespace stoker::kernels::sm90 {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerRegisters = 24;
inline constexpr int kConsumerRegisters = 240;
inline constexpr int kBarrierBytes = 1024;  // first in shared memory
inline constexpr int kTurnBarrier = 1;      // named barriers, one for each consumer
inline constexpr int kFirstFreeBarrier = 3;
inline constexpr int kPanelBytes = kPanelRows * kRowBytes;
inline constexpr int kStepBytes = 32;  // of k, in one wgmma

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The block's shared memory, from the 1024-byte boundary that swizzled tiles need.
__device__ __forceinline__ uint32_t shared_base() {
  extern __shared__ __align__(1024) uint8_t gemm_shared[];
  return ptx::shared_offset(gemm_shared);
}

// One thread's place in the ring. A stage is 128 bytes of k. All of a's tiles come first in memory,
// then b's; when b is kept, the ring has as many stages as b leaves room for.
template <int kTileM, int kTileN, int kStages, int kBPanelRows = kPanelRows>
class StageRing {
 public:
  static constexpr int kABytes = kTileM * kRowBytes;
  static constexpr int kBBytes = kTileN * kRowBytes;
  static constexpr int kStageBytes = kABytes + kBBytes;
  static constexpr int kEnd = kBarrierBytes + kStages * kStageBytes;
  static constexpr int kMostStages = kStages * kStageBytes / kABytes;
  static constexpr int kBarriersEnd = 16 * kMostStages;
  static_assert(kEnd <= kSharedBytes);

  __device__ explicit StageRing(Divisor stages = Divisor(kStages)) : stages_(stages) {}

  // `readers` counts the warps of one block that read each stage.
  __device__ static void init(int readers) {
    for (int stage = 0; stage < kMostStages; ++stage) {
      ptx::mbarrier_init(full(stage), 1);
      ptx::mbarrier_init(empty(stage), readers * kClusterBlocks);
    }
  }

  __device__ uint32_t a() const { return shared_base() + kBarrierBytes + stage_ * kABytes; }
  __device__ uint32_t b() const { return kept_b(stage_); }
  __device__ uint32_t kept_b(int k_stage) const {
    return shared_base() + kBarrierBytes + stages_.value() * kABytes + k_stage * kBBytes;
  }

  __device__ void advance() {
    if (++stage_ == stages_.value()) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ void skip(uint32_t stages) {
    parity_ ^= stages_.quotient(stage_ + stages) % 2;
    stage_ = stages_.remainder(stage_ + stages);
  }

  // Producer: fills the stage with the tiles at (row, k) of a and (column, k) of b. This block
  // brings every second panel of b; `panel_step` leads from one of its panels to the next.
  template <ptx::Major kA, ptx::Major kB>
  __device__ void fill(const TensorMap& a_map, const TensorMap& b_map, int row, int column,
                       int panel_step, int k) {
    ptx::mbarrier_wait(empty(stage_), parity_ ^ 1);
    ptx::mbarrier_arrive_expect(full(stage_), kStageBytes);
    ptx::tma_load(a(), a_map, full(stage_), kA == ptx::Major::k ? k : row,
                  kA == ptx::Major::k ? row : k);
#pragma unroll
    for (int i = 0; i < kTileN / kBPanelRows / kClusterBlocks; ++i) {
      const uint32_t to =
          b() + (i * kClusterBlocks + ptx::cluster_rank()) * kBPanelRows * kRowBytes;
      const int n = column + i * panel_step;
      ptx::tma_load_multicast(to, b_map, full(stage_), kB == ptx::Major::k ? k : n,
                              kB == ptx::Major::k ? n : k, kBothBlocks);
    }
    advance();
  }

  // Producer: fills the stage with a alone, of which this block brings one panel. A block's first
  // tile also brings b's panels, for which `load_b(barrier)` asks.
  template <typename LoadB>
  __device__ void fill_a(const TensorMap& a_map, int row, int k, bool with_b, LoadB load_b) {
    static_assert(kTileM == kClusterBlocks * kPanelRows);
    ptx::mbarrier_wait(empty(stage_), parity_ ^ 1);
    ptx::mbarrier_arrive_expect(full(stage_), with_b ? kStageBytes : kABytes);
    ptx::tma_load_multicast(a() + ptx::cluster_rank() * kPanelBytes, a_map, full(stage_), k,
                            row + ptx::cluster_rank() * kPanelRows, kBothBlocks);
    if (with_b) load_b(full(stage_));
    advance();
  }

  __device__ void wait_until_full() const { ptx::mbarrier_wait(full(stage_), parity_); }

  // Consumer warp: hands the stage before this one back to both producers.
  __device__ void release_previous() const {
    const uint32_t barrier = empty((stage_ == 0 ? stages_.value() : stage_) - 1);
    if (lane_index() < kClusterBlocks) ptx::mbarrier_arrive_cluster(barrier, lane_index());
  }

 private:
  static constexpr uint16_t kBothBlocks = 0b11;

  __device__ static uint32_t full(uint32_t stage) { return shared_base() + 16 * stage; }
  __device__ static uint32_t empty(uint32_t stage) { return full(stage) + 8; }

  Divisor stages_;
  uint32_t stage_ = 0;
  uint32_t parity_ = 0;
};

// Runs `produce` in one thread, and `consume(consumer)` in each of the two other warpgroups.
template <typename Produce, typename Consume>
__device__ __forceinline__ void run_roles(Produce produce, Consume consume) {
  ptx::fence_mbarrier_init();
  ptx::cluster_sync();
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0 && ptx::elect_one()) produce();
    __syncwarp();
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(warp / 4 - 1);
  }
  ptx::cluster_sync();  // the other block may still signal our barriers
}

}  // namespace stoker::kernels::sm90
