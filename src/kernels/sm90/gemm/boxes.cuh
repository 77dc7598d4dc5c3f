#pragma once

#include "kernels/generated/packs.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/scalar.cuh"
#include "kernels/ptx/stmatrix.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

// Moves boxes of 16 rows by 64 columns between a warp's registers and global memory, through slots
// of shared memory that belong to that warp alone, so an epilogue needs no barrier between warps.
namespace stoker::kernels::sm90 {

// A thread's share of a box, laid out as accumulators are. Pair p is two neighbouring columns, from
// 8 (p / 2) + 2 (lane % 4), of row lane / 4 + 8 (p % 2).
inline constexpr int kBoxPairs = 16;
inline constexpr int kBoxValues = 2 * kBoxPairs;

// In bf16, or with two FP8 values in the low half of each word.
struct Box {
  uint32_t pairs[kBoxPairs];

  template <DType kType>
  __device__ __forceinline__ float at(int i) const {
    if constexpr (kType == DType::bf16) {
      return i % 2 ? generated::high_bf16(pairs[i / 2]) : generated::low_bf16(pairs[i / 2]);
    } else {
      const float2 pair = generated::from_fp8_pair<kType>(pairs[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

// Where the consumers' slots begin, and this warp's barriers. Each warpgroup's slots for reading
// are contiguous.
struct WarpMemory {
  __device__ uint32_t read_slots(int read_bytes) const { return base + warp * read_bytes; }
  __device__ uint32_t write_slots(int read_bytes) const {
    return base + kConsumerWarps * read_bytes + warp * (kWarpBytes - read_bytes);
  }

  uint32_t base, barriers;
  int warp;
};

// The address that this lane gives to ldmatrix or stmatrix for pairs 4 group ... 4 group + 3.
__device__ __forceinline__ uint32_t bf16_group_offset(int group) {
  return ptx::swizzled_offset(lane_index() % 16, lane_index() / 16) ^ (group * 32);
}

__device__ __forceinline__ Box load_bf16_box(uint32_t slot) {
  Box box;
#pragma unroll
  for (int group = 0; group < 4; ++group) {
    const ptx::Fragment four = ptx::ldmatrix(slot + bf16_group_offset(group));
#pragma unroll
    for (int i = 0; i < 4; ++i) box.pairs[4 * group + i] = four.matrix[i];
  }
  return box;
}

// FP8 boxes have rows of 64 bytes, with the 64-byte swizzle.
__device__ __forceinline__ uint32_t fp8_pair_address(uint32_t slot, int p) {
  const int row = lane_index() / 4;
  const uint32_t first = row * 64 + row / 2 * 16 + lane_index() % 4 * 2;
  return slot + (first ^ (p / 4 * 16)) + p / 2 % 2 * 8 + p % 2 * 8 * 64;
}

__device__ __forceinline__ Box load_fp8_box(uint32_t slot) {
  Box box;
  STOKER_EACH(p, kBoxPairs) {
    asm volatile("ld.shared.u16 %0, [%1];"
                 : "=r"(box.pairs[p])
                 : "r"(fp8_pair_address(slot, p))
                 : "memory");
  }
  return box;
}

// For a value that all lanes have. ptxas keeps the result of this reduction outside their
// registers.
__device__ __forceinline__ float in_uniform_register(float value) {
  return __uint_as_float(__reduce_or_sync(0xffffffff, __float_as_uint(value)));
}

__device__ __forceinline__ void prefetch_to_l1(const float* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

// Each call loads again, where the compiler would keep the values, and spill.
__device__ __forceinline__ float2 load_pair(const float2* from) {
  float2 pair;
  asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "l"(from));
  return pair;
}

// A box of a bf16 matrix with at most 64 columns, straight from global memory. The rest are zeros
// with a sign, which the compiler knows to add nothing.
template <int kCols>
__device__ __forceinline__ Box load_narrow_box(const uint16_t* matrix, int stride, int row,
                                               int rows, bool wanted) {
  Box box;
  STOKER_EACH(p, kBoxPairs) {
    const int64_t own_row = std::min(row + lane_index() / 4 + p % 2 * 8, rows - 1);
    const auto* pairs = reinterpret_cast<const uint32_t*>(matrix + own_row * stride + p / 2 * 8);
    box.pairs[p] = p / 2 * 8 < kCols && wanted ? __ldg(pairs + lane_index() % 4) : 0x80008000;
  }
  return box;
}

// A tile's FP8 values, on their way to a transposed copy. Each word has two columns of the thread's
// upper row, and then of its lower row.
struct TransposedTile {
  uint32_t words[kTileBlocks][kTileColumns / 8];

  __device__ __forceinline__ void put(int block, int box, const Box& values) {
    STOKER_EACH(group, kBoxPairs / 2) {
      words[block][box * kBoxPairs / 2 + group] =
          __byte_perm(values.pairs[2 * group], values.pairs[2 * group + 1], 0x5410);
    }
  }

  // The warpgroup assembles the whole tile where its side inputs were, so that global memory gets
  // runs of 128 tokens. Those slots are free again once it has met to take its next turn.
  __device__ __forceinline__ void write(const TensorMap& map, const WarpMemory& memory, int row,
                                        int column) const {
    constexpr int kReadBytes = kTileRows * kTileColumns / 4;
    const int warp = memory.warp % 4;
    const uint32_t tile = memory.read_slots(kReadBytes) - warp * kReadBytes;
    const uint32_t barrier = kFirstFreeBarrier + memory.warp / 4;
    ptx::named_barrier_sync(barrier, kWarpgroupThreads);
    STOKER_EACH(block, kTileBlocks) STOKER_EACH(odd, 2) {
      const uint32_t first = tile + lane_index() / 4 +
                             ptx::swizzled_offset(lane_index() % 4 * 2 + odd, 4 * block + warp);
      STOKER_EACH(group, kTileColumns / 8) {
        const uint32_t rows = words[block][group] >> 8 * odd;
        asm volatile("st.shared.u8 [%0], %1; st.shared.u8 [%0 + 8], %2;" ::"r"(
                         first + group * 8 * kRowBytes),
                     "r"(rows), "r"(rows >> 16)
                     : "memory");
      }
    }
    ptx::fence_async_shared();
    ptx::named_barrier_sync(barrier, kWarpgroupThreads);
    if (warp == 0 && ptx::elect_one()) {
      ptx::tma_store(map, tile, row, column);
      ptx::tma_commit();
      ptx::tma_wait_read();
    }
    __syncwarp();
  }
};

template <int kSlots>
class BoxWriter {
 public:
  __device__ explicit BoxWriter(uint32_t slots) : slots_(slots) {}

  __device__ void write_bf16(const Box& box, const TensorMap& map, int row, int column) {
    const uint32_t slot = acquire({&map, row, column});
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const uint32_t* four = box.pairs + 4 * group;
      ptx::stmatrix(slot + bf16_group_offset(group), four[0], four[1], four[2], four[3]);
    }
  }

  __device__ void write_fp8(const Box& box, const TensorMap& map, int row, int column) {
    const uint32_t slot = acquire({&map, row, column});
#pragma unroll
    for (int p = 0; p < kBoxPairs; ++p) {
      asm volatile("st.shared.u16 [%0], %1;" ::"r"(fp8_pair_address(slot, p)),
                   "h"(static_cast<uint16_t>(box.pairs[p]))
                   : "memory");
    }
  }

  // A box is sent only when the next is ready, so that the fence finds its stores long finished.
  // This sends the last.
  __device__ void flush() {
    if (waiting_.map == nullptr) return;
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one()) {
      ptx::tma_store(*waiting_.map, slot(), waiting_.column, waiting_.row);
      ptx::tma_commit();
    }
    waiting_.map = nullptr;
  }

  // Shared memory must outlive the copies that read it.
  __device__ void drain() const { ptx::tma_wait_read(); }

 private:
  struct Destination {
    const TensorMap* map = nullptr;
    int row = 0, column = 0;
  };

  __device__ uint32_t slot() const { return slots_ + next_ * box_bytes(DType::bf16); }

  __device__ uint32_t acquire(const Destination& destination) {
    flush();
    waiting_ = destination;
    ptx::tma_wait_read<kSlots - 1>();
    __syncwarp();
    next_ = next_ + 1 == kSlots ? 0 : next_ + 1;
    return slot();
  }

  Destination waiting_;
  uint32_t slots_;
  uint32_t next_ = 0;
};

}  // namespace stoker::kernels::sm90
