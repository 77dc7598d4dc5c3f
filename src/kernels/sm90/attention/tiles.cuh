#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/scalar.cuh"
#include "kernels/ptx/stmatrix.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/sm90/attention/layout.h"

// What both passes do with tiles. In shared memory, a tile of bf16 rows is a series of swizzled
// panels (see ptx/wgmma.cuh): channels 0 to 63 of every row, then channels 64 to 127, and so on.
namespace stoker::kernels::hopper {

using namespace ptx;

inline constexpr int kWarpgroup = 128;  // threads
inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpRows = 16;  // of a warpgroup's 64
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kWarpPanelBytes = kWarpRows * kPanelRowBytes;

// The earliest key that a query sees. Queries past the end follow the last document.
__device__ __forceinline__ int first_visible_key(const Sizes& sizes, const int32_t* document_start,
                                                 int batch, int query) {
  int first = 0;
  if (document_start) {
    first = document_start[int64_t{batch} * sizes.length + min(query, sizes.length - 1)];
  }
  return min(max(first, query - sizes.window), query);
}

// Where a tile starts in a head tensor.
struct Place {
  int position, head, batch;
};

template <int kRows, int kHeadSize>
__device__ __forceinline__ void load_tile(uint32_t to, const TensorMap& map, uint32_t barrier,
                                          Place at, Eviction eviction = Eviction::normal) {
#pragma unroll
  for (int panel = 0; panel < stored_width(kHeadSize) / kPanelWidth; ++panel) {
    tma_load(to + panel * kRows * kPanelRowBytes, map, barrier, panel * kPanelWidth, at.position,
             at.head, at.batch, eviction);
  }
}

template <int kHeadSize>
__device__ __forceinline__ void prefetch_tile(const TensorMap& map, Place at) {
#pragma unroll
  for (int channel = 0; channel < kHeadSize; channel += kPanelWidth) {
    tma_prefetch(map, channel, at.position, at.head, at.batch);
  }
}

// Byte offset of the `step`th 16 channels in a tile of kRows rows.
template <int kRows>
__device__ constexpr uint32_t channel_step(int step) {
  return step / 4 * kRows * kPanelRowBytes + step % 4 * 32;
}

// Starts d (+)= a * tile, where `a` is packed in registers and has a column for each row of the
// tile.
template <int kRows, int kCount, int kPacked>
__device__ __forceinline__ void start_weighted_sum(float (&d)[kCount], const uint32_t (&a)[kPacked],
                                                   uint32_t tile, bool accumulate) {
  const uint64_t rows = wgmma_descriptor(tile, kRows * kPanelRowBytes);
#pragma unroll
  for (int step = 0; step < kPacked / 4; ++step) {
    wgmma_rs<Major::mn>(d, a + 4 * step, wgmma_advance(rows, step * 16 * kPanelRowBytes),
                        accumulate || step > 0);
  }
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// A barrier that warps arrive at counts one arrival for each. Racecheck may then miss the other
// lanes, so every lane arrives instead where the next writer is a thread and not a tensor map.
__device__ __forceinline__ void warp_arrive(uint32_t barrier) {
  __syncwarp();
  if (elect_one()) mbarrier_arrive(barrier);
}

template <int kCount>
__device__ __forceinline__ void pack_all(uint32_t (&packed)[kCount / 2],
                                         const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) packed[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
}

// The address that this lane gives ldmatrix or stmatrix for the `step`th 16 columns of its warp's
// 16 rows, which start at `rows` in the first panel of kRows rows.
template <int kRows>
__device__ __forceinline__ uint32_t fragment_address(uint32_t rows, int step) {
  const uint32_t first = rows + swizzled_offset(lane_index() % 16, lane_index() / 16);
  return (first ^ (step % 4 * 32)) + step / 4 * kRows * kPanelRowBytes;
}

// Writes a warp's 16 packed rows where TMA or wgmma can read them after a barrier.
template <int kRows, int kPacked>
__device__ __forceinline__ void stage_rows(uint32_t rows, const uint32_t (&packed)[kPacked]) {
#pragma unroll
  for (int step = 0; step < kPacked / 4; ++step) {
    const uint32_t* four = packed + 4 * step;
    stmatrix(fragment_address<kRows>(rows, step), four[0], four[1], four[2], four[3]);
  }
  fence_async_shared();
}

// Rounds a warp's 16 rows of results into its own staging memory, once TMA has read all but the
// newest kPending stores. A thread's upper and lower row each have a factor.
template <int kPending = 0, int kCount>
__device__ __forceinline__ void stage_results(uint32_t staging, const float (&values)[kCount],
                                              float upper, float lower) {
  uint32_t packed[kCount / 2];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float factor = i % 2 == 0 ? upper : lower;
    packed[i] = pack_bf16(values[2 * i] * factor, values[2 * i + 1] * factor);
  }
  tma_wait_read<kPending>();
  __syncwarp();
  stage_rows<kWarpRows>(staging, packed);
  __syncwarp();
}

template <int kHeadSize>
__device__ __forceinline__ void store_staged(const TensorMap& map, Place at, uint32_t staging) {
  if (elect_one()) {
#pragma unroll
    for (int panel = 0; panel < stored_width(kHeadSize) / kPanelWidth; ++panel) {
      tma_store(map, staging + panel * kWarpPanelBytes, panel * kPanelWidth, at.position, at.head,
                at.batch);
    }
    tma_commit();
  }
}

// Sends a warp's 16 rows of results to a head tensor.
template <int kPending = 0, int kCount>
__device__ __forceinline__ void store_rows(const TensorMap& map, Place at, uint32_t staging,
                                           const float (&values)[kCount], float upper,
                                           float lower) {
  stage_results<kPending>(staging, values, upper, lower);
  store_staged<2 * kCount>(map, at, staging);
}

template <typename Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// The barriers of one buffer: its writers arrive at `full`, its readers at `empty`.
struct Handover {
  uint64_t full_barrier, empty_barrier;

  __device__ uint32_t full() const { return shared_offset(&full_barrier); }
  __device__ uint32_t empty() const { return shared_offset(&empty_barrier); }

  __device__ void init(int writers, int readers) {
    mbarrier_init(full(), writers);
    mbarrier_init(empty(), readers);
  }
};

// A place in a ring of buffers, and the parity of the lap.
template <int kSlots>
struct RingCursor {
  uint32_t slot = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
  __device__ void wait_full(const Handover (&ring)[kSlots]) const {
    mbarrier_wait(ring[slot].full(), lap);
  }
  __device__ void wait_empty(const Handover (&ring)[kSlots]) const {
    mbarrier_wait(ring[slot].empty(), lap ^ 1);
  }
};

}  // namespace stoker::kernels::hopper
