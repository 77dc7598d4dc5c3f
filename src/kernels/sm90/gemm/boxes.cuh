#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/scalar.cuh"
#include "kernels/ptx/stmatrix.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"
#include "kernels/sm90/gemm/recipe.h"

// Moves boxes of 16 rows by 64 columns between a warp's registers and global memory, through slots
// of shared memory that belong to that warp alone, so an epilogue needs no barrier between warps.
namespace stoker::kernels::sm90 {

// A thread's share of a box, laid out as accumulators are. Pair p is two neighbouring columns, from
// 8 (p / 2) + 2 (lane % 4), of row lane / 4 + 8 (p % 2).
inline constexpr int kBoxPairs = 16;
inline constexpr int kBoxValues = 2 * kBoxPairs;

constexpr int box_bytes(DType type) { return kBoxRows * kBoxColumns * size_of(type); }

template <DType kType>
struct PackedBox {
  uint32_t pairs[kBoxPairs];

  __device__ float2 pair(int p) const {
    if constexpr (kType == DType::bf16) {
      return {__uint_as_float(pairs[p] << 16), __uint_as_float(pairs[p] & 0xffff0000)};
    } else {
      static_assert(kType == DType::e4m3);
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[p], __NV_E4M3));
    }
  }

  __device__ float operator[](int i) const { return i % 2 ? pair(i / 2).y : pair(i / 2).x; }
};

__device__ __forceinline__ PackedBox<DType::bf16> rounded_to_bf16(const float* values) {
  PackedBox<DType::bf16> box;
#pragma unroll
  for (int p = 0; p < kBoxPairs; ++p)
    box.pairs[p] = ptx::pack_bf16(values[2 * p], values[2 * p + 1]);
  return box;
}

// With kRectify, negative values become zero.
template <DType kType, bool kRectify = false>
__device__ __forceinline__ uint16_t to_fp8_pair(float low, float high) {
  if constexpr (kRectify) {
    static_assert(kType == DType::e4m3);
    uint16_t pair;
    asm("cvt.rn.satfinite.relu.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                  kType == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
}

// The address that this lane gives to ldmatrix or stmatrix for pairs 4 group ... 4 group + 3.
__device__ __forceinline__ uint32_t bf16_group_offset(int group) {
  return ptx::swizzled_offset(lane_index() % 16, lane_index() / 16) ^ (group * 32);
}

__device__ __forceinline__ PackedBox<DType::bf16> load_bf16_box(uint32_t slot) {
  PackedBox<DType::bf16> box;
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

template <DType kType, int kSlots>
class BoxReader {
 public:
  __device__ BoxReader(uint32_t slots, uint32_t barriers) : slots_(slots), barriers_(barriers) {}

  // One thread asks for a box, once the slot's last one has been taken.
  __device__ void request(int slot, const TensorMap& map, int row, int column) const {
    ptx::mbarrier_arrive_expect(barriers_ + 8 * slot, box_bytes(kType));
    ptx::tma_load(slots_ + slot * box_bytes(kType), map, barriers_ + 8 * slot, column, row);
  }

  __device__ PackedBox<kType> take(int slot) {
    const PackedBox<kType> box = peek(slot);
    parities_ ^= 1 << slot;
    return box;
  }

  __device__ PackedBox<kType> peek(int slot) const {
    ptx::mbarrier_wait(barriers_ + 8 * slot, parities_ >> slot & 1);
    const uint32_t from = slots_ + slot * box_bytes(kType);
    PackedBox<kType> box;
    if constexpr (kType == DType::bf16) {
      box = load_bf16_box(from);
    } else {
#pragma unroll
      for (int p = 0; p < kBoxPairs; ++p) {
        asm volatile("ld.shared.u16 %0, [%1];"
                     : "=r"(box.pairs[p])
                     : "r"(fp8_pair_address(from, p))
                     : "memory");
      }
    }
    return box;
  }

 private:
  uint32_t slots_, barriers_;
  uint32_t parities_ = 0;
};

template <int kSlots>
class BoxWriter {
 public:
  __device__ explicit BoxWriter(uint32_t slots) : slots_(slots) {}

  __device__ void write_bf16(const float* values, const TensorMap& map, int row, int column) {
    const auto rounded = rounded_to_bf16(values);
    const uint32_t slot = acquire({&map, row, column});
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const uint32_t* four = rounded.pairs + 4 * group;
      ptx::stmatrix(slot + bf16_group_offset(group), four[0], four[1], four[2], four[3]);
    }
  }

  template <DType kType, bool kRectify>
  __device__ void write_fp8(const float* values, float factor, const TensorMap& map, int row,
                            int column) {
    uint16_t pairs[kBoxPairs];
#pragma unroll
    for (int p = 0; p < kBoxPairs; ++p) {
      pairs[p] = to_fp8_pair<kType, kRectify>(values[2 * p] * factor, values[2 * p + 1] * factor);
    }
    const uint32_t slot = acquire({&map, row, column});
#pragma unroll
    for (int p = 0; p < kBoxPairs; ++p) {
      asm volatile("st.shared.u16 [%0], %1;" ::"r"(fp8_pair_address(slot, p)), "h"(pairs[p])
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

  // The slot that a box will leave through, if `earlier` other boxes are written before it.
  __device__ uint32_t coming_slot(int earlier) const {
    return slots_ + (next_ + 1 + earlier) % kSlots * box_bytes(DType::bf16);
  }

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
