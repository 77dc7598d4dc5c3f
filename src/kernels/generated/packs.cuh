#pragma once

#include "kernels/generated/math.cuh"

// Generated code has an outer r, p and i of 0, for the steps that do not loop over them.
#pragma nv_diag_suppress 780

// For kernels in which a thread holds a few neighbouring elements of a row.
namespace stoker::kernels::generated {

// kCount elements as they lie in memory, moved by the widest accesses that fit.
template <DType kType, int kCount>
struct Pack {
  static constexpr int kBytes = kCount * size_of(kType);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t words[kWords];

  __device__ static Pack load(const void* start, int64_t element) {
    const char* from = static_cast<const char*>(start) + element * size_of(kType);
    Pack pack;
    if constexpr (kBytes >= 16) {
      STOKER_EACH(i, kBytes / 16) {
        const uint4 four = reinterpret_cast<const uint4*>(from)[i];
        uint32_t* to = pack.words + 4 * i;
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      }
    } else if constexpr (kBytes == 8) {
      const uint2 two = *reinterpret_cast<const uint2*>(from);
      pack.words[0] = two.x, pack.words[1] = two.y;
    } else if constexpr (kBytes == 4) {
      pack.words[0] = *reinterpret_cast<const uint32_t*>(from);
    } else if constexpr (kBytes == 2) {
      pack.words[0] = *reinterpret_cast<const uint16_t*>(from);
    } else {
      pack.words[0] = *reinterpret_cast<const uint8_t*>(from);
    }
    return pack;
  }

  // A load with a branch would wait for the one before it, so what is absent is read and dropped.
  __device__ static Pack load(const void* start, int64_t element, bool exists) {
    Pack pack = load(start, exists ? element : 0);
    STOKER_EACH(i, kWords) pack.words[i] = exists ? pack.words[i] : 0;
    return pack;
  }

  __device__ void store(void* start, int64_t element) const {
    char* to = static_cast<char*>(start) + element * size_of(kType);
    if constexpr (kBytes >= 16) {
      STOKER_EACH(i, kBytes / 16) {
        const uint32_t* four = words + 4 * i;
        reinterpret_cast<uint4*>(to)[i] = {four[0], four[1], four[2], four[3]};
      }
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<uint32_t*>(to) = words[0];
    } else {
      static_assert(kBytes == 2);
      *reinterpret_cast<uint16_t*>(to) = words[0];
    }
  }

  __device__ auto operator[](int i) const {
    if constexpr (kType == DType::f32) {
      return __uint_as_float(words[i]);
    } else if constexpr (kType == DType::bf16) {
      return i % 2 ? high_bf16(words[i / 2]) : low_bf16(words[i / 2]);
    } else if constexpr (kType == DType::i32) {
      return int64_t{static_cast<int32_t>(words[i])};
    } else if constexpr (kType == DType::i64) {
      return static_cast<int64_t>(words[2 * i] | uint64_t{words[2 * i + 1]} << 32);
    } else {
      const float2 pair = from_fp8_pair<kType>(words[i / 4] >> (i / 2 % 2 * 16));
      return i % 2 ? pair.y : pair.x;
    }
  }

  // From value(0) ... value(kCount - 1).
  template <typename Value>
  __device__ __forceinline__ static Pack of(Value value) {
    Pack pack;
    STOKER_EACH(i, kWords) {
      if constexpr (kType == DType::f32) {
        pack.words[i] = __float_as_uint(value(i));
      } else if constexpr (kType == DType::bf16) {
        pack.words[i] = ptx::pack_bf16(value(2 * i), kCount > 1 ? value(2 * i + 1) : 0);
      } else if constexpr (kType == DType::i32) {
        pack.words[i] = value(i);
      } else if constexpr (kType == DType::i64) {
        pack.words[i] = value(i / 2) >> (i % 2 * 32);
      } else {
        pack.words[i] = to_fp8_pair<kType>(value(4 * i), value(4 * i + 1)) |
                        uint32_t{to_fp8_pair<kType>(value(4 * i + 2), value(4 * i + 3))} << 16;
      }
    }
    return pack;
  }
};

__device__ __forceinline__ void prefetch(const void* start, int64_t bytes) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(start) + bytes));
}

template <bool kTakesMax>
__device__ __forceinline__ float combined(float x, float y) {
  return kTakesMax ? maximum(x, y) : x + y;
}

// Combines each value over the kLanes neighbouring threads that share its group, in a fixed order,
// and gives all of them the result. With more than a warp's lanes, the whole block calls this.
template <int kLanes, int kThreads, bool kTakesMax, int kCount>
__device__ __forceinline__ void across_lanes(float (&values)[kCount]) {
  STOKER_EACH(halving, 5) {
    const int step = 16 >> halving;
    if (step >= kLanes) continue;
    STOKER_EACH(i, kCount) {
      values[i] = combined<kTakesMax>(values[i], __shfl_xor_sync(kAllLanes, values[i], step));
    }
  }
  if constexpr (kLanes > 32) {
    constexpr int kWarps = kLanes / 32;
    __shared__ __align__(16) float by_warp[kThreads / 32][kCount];
    const int thread = threadIdx.x + threadIdx.y * blockDim.x;
    __syncthreads();
    if (thread % 32 == 0) {
      STOKER_EACH(i, kCount) by_warp[thread / 32][i] = values[i];
    }
    __syncthreads();
    const int first = thread / kLanes * kWarps;
    STOKER_EACH(warp, kWarps) STOKER_EACH(i, kCount) {
      const float part = by_warp[first + warp][i];
      values[i] = warp == 0 ? part : combined<kTakesMax>(values[i], part);
    }
  }
}

// Adds up each value over the block's kDown rows of threads. Only the first row gets the sums.
template <int kAcross, int kDown, int kCount>
__device__ __forceinline__ void down_block(float (&values)[kCount]) {
  if constexpr (kDown > 1) {
    __shared__ float by_thread[kDown][kAcross];
    STOKER_EACH(i, kCount) {
      __syncthreads();
      by_thread[threadIdx.y][threadIdx.x] = values[i];
      __syncthreads();
      if (threadIdx.y > 0) continue;
      for (int y = 1; y < kDown; ++y) values[i] += by_thread[y][threadIdx.x];
    }
  }
}

#if __CUDA_ARCH__ >= 900 && !defined(STOKER_PORTABLE)
inline constexpr bool kHasVectorAtomics = true;
#else
inline constexpr bool kHasVectorAtomics = false;
#endif

// A sum that only this thread adds to. As an atomic it need not wait for the old value.
template <int kCount>
__device__ __forceinline__ void add_to(float* to, const float* values) {
  if constexpr (kCount % 4 == 0 && kHasVectorAtomics) {
    STOKER_EACH(i, kCount / 4) {
      const float* four = values + 4 * i;
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + 4 * i), "f"(four[0]),
                   "f"(four[1]), "f"(four[2]), "f"(four[3]));
    }
  } else {
    STOKER_EACH(i, kCount) atomicAdd(to + i, values[i]);
  }
}

// For __launch_bounds__. Where shared memory holds the strips of only a few blocks, ptxas should
// not spill to fit more. 0 leaves that to it.
#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
inline constexpr int kLeastBlocksWithStrips = 1;
#else
inline constexpr int kLeastBlocksWithStrips = 0;
#endif

// kStripRows rows of the FP8 values that kLanes neighbouring threads hold, eight each, on their way
// to a transposed copy.
template <int kLanes>
class Strip {
 public:
  static constexpr int kRowWords = 2 * kLanes;

  // `number` counts the block's strips.
  __device__ explicit Strip(int number) {
    extern __shared__ __align__(16) uint32_t staged_strips[];
    words_ = staged_strips + number * kStripRows * kRowWords;
  }

  __device__ void put(int row, const uint32_t (&eight)[2]) const {
    *reinterpret_cast<uint2*>(at(row, lane() * 2)) = {eight[0], eight[1]};
  }

  // `column` is this thread's first, and `end` is past the strip's last. A pair of lanes takes four
  // columns, 16 rows each.
  __device__ void write(uint8_t* to, int64_t stride, int first_row, int rows, int column,
                        int end) const {
    const int top = lane() % 2 * 16;
    __syncwarp();
#pragma unroll 1
    for (int word = lane() / 2; word < kRowWords; word += kLanes / 2) {
      const int first_column = column - lane() * 8 + word * 4;
      if (first_column >= end || first_row + top >= rows) break;
      uint32_t tiles[4][4];
      STOKER_EACH(i, 16) tiles[i / 4][i % 4] = *at(top + i, word);
      STOKER_EACH(i, 4) transpose_bytes(tiles[i]);
      STOKER_EACH(i, 4) {
        *reinterpret_cast<uint4*>(to + (first_column + i) * stride + first_row + top) = {
            tiles[0][i], tiles[1][i], tiles[2][i], tiles[3][i]};
      }
    }
    __syncwarp();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kLanes; }

  // The lower 16 rows are shifted by half the banks, as a pair of lanes reads both halves at once.
  __device__ uint32_t* at(int row, int word) const {
    return words_ + row * kRowWords + (word ^ (row & 16 & (kRowWords - 1)));
  }

  __device__ static void transpose_bytes(uint32_t (&rows)[4]) {
    const uint32_t upper_left = __byte_perm(rows[0], rows[1], 0x5140);
    const uint32_t upper_right = __byte_perm(rows[0], rows[1], 0x7362);
    const uint32_t lower_left = __byte_perm(rows[2], rows[3], 0x5140);
    const uint32_t lower_right = __byte_perm(rows[2], rows[3], 0x7362);
    rows[0] = __byte_perm(upper_left, lower_left, 0x5410);
    rows[1] = __byte_perm(upper_left, lower_left, 0x7632);
    rows[2] = __byte_perm(upper_right, lower_right, 0x5410);
    rows[3] = __byte_perm(upper_right, lower_right, 0x7632);
  }

  uint32_t* words_;
};

}  // namespace stoker::kernels::generated
