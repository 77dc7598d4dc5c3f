#pragma once

#include "kernels/sm90/gemm/boxes.cuh"

// An epilogue's sums. A thread's accumulators cover four rows, which it shares with three other
// lanes. Each of those four lanes looks after one row, its own.
namespace stoker::kernels::sm90 {

// Of the thread's row `r`, from the warp's first.
__device__ __forceinline__ int row_offset(int r) {
  return lane_index() / 4 + r % 2 * 8 + r / 2 * kPanelRows;
}

__device__ __forceinline__ int own_row_offset() { return row_offset(lane_index() % 4); }

// What the lane that looks after row `r` holds.
__device__ __forceinline__ float of_row(float own, int r) {
  return __shfl_sync(0xffffffff, own, r, 4);
}

__device__ __forceinline__ float sum_over_row(float value) {
  value += __shfl_xor_sync(0xffffffff, value, 1);
  return value + __shfl_xor_sync(0xffffffff, value, 2);
}

// Turns kCount of the threads' partial sums for each row into sums over the whole row, which spans
// kTiles tiles.
//
// Neighbouring clusters work on those tiles at the same time, so each warp posts its sums in global
// memory and waits for the others', while the block's other consumer keeps the tensor cores busy.
// The same few clusters meet on every row, and wait for no others. Clusters start in order, so when
// other work holds some SMs, the groups that are complete finish and make room for the rest.
template <int kTiles, int kCount>
__device__ __forceinline__ void sum_across_tiles(float (&sums)[kCount][4], uint32_t* exchange,
                                                 int row, int column) {
  constexpr uint32_t kUnknown = 0xffffffff;  // a NaN that no addition yields
  // Seconds' worth. If a row's other tiles can never start, the launch fails and does not hang.
  constexpr int kMostPolls = 1 << 25;
  volatile uint32_t* posted = exchange + row / kTileRows * (kCount * kTiles * kTileRows) +
                              row % kPanelRows / kBoxRows * 32 + lane_index();
  STOKER_EACH(i, kCount) {
    float own = 0;
    STOKER_EACH(r, 4) {
      const float sum = sum_over_row(sums[i][r]);
      if (lane_index() % 4 == r) own = sum;
    }
    posted[i * kTiles * kTileRows + column] = __float_as_uint(own);
  }

  float totals[kCount];
  bool waiting;
  int polls = 0;
  do {
    // A fault stands in for __trap(), with which ptxas gives the consumers too few registers.
    ptx::store_if(++polls == kMostPolls, nullptr, 0);
    uint32_t bits[kCount * kTiles];
    STOKER_EACH(i, kCount * kTiles) bits[i] = posted[i * kTileRows];
    waiting = false;
    STOKER_EACH(i, kCount * kTiles) {
      totals[i / kTiles] = (i % kTiles > 0 ? totals[i / kTiles] : -0.0F) + __uint_as_float(bits[i]);
      waiting |= bits[i] == kUnknown;
    }
  } while (__any_sync(0xffffffff, waiting));
  STOKER_EACH(i, kCount) STOKER_EACH(r, 4) sums[i][r] = of_row(totals[i], r);
}

__device__ __forceinline__ void add_to_total(float* total, float value) {
  STOKER_EACH(halving, 5) value += __shfl_xor_sync(0xffffffff, value, 16 >> halving);
  if (lane_index() == 0) atomicAdd(total, value);
}

// Adds a warp's rows to each column's total. Each lane keeps the sums of two columns of each box,
// and hands them over only when the warp moves on to other columns.
class ColumnSums {
 public:
  // `parts` are the sums of the thread's two rows of a box, for each of its 16 columns.
  __device__ __forceinline__ void add(int box, const float (&parts)[kBoxPairs]) {
    STOKER_EACH(odd, 2) {
      float groups[kGroups];
      STOKER_EACH(group, kGroups) groups[group] = parts[2 * group + odd];
      sums_[box][odd] += own_group_total(groups);
    }
  }

  template <int kBoxes>
  __device__ __forceinline__ void flush(int column, float* totals, int cols, float factor) {
    STOKER_EACH(box, kBoxes) {
      const int own = column + box * kBoxColumns + 2 * lane_index();
      // No branch, for the same reason as ptx::store_if.
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3}; }" ::"r"(
              int{own < cols}),
          "l"(totals + own), "f"(sums_[box][0] * factor), "f"(sums_[box][1] * factor)
          : "memory");
      sums_[box][0] = sums_[box][1] = 0;
    }
  }

  static constexpr int kPastTheEnd = 1 << 30;

 private:
  static constexpr int kGroups = kBoxColumns / 8;

  // The sum of groups[lane / 4] over the eight lanes that hold the same columns. At each step a
  // lane hands half of its values to a partner.
  __device__ static float own_group_total(float (&groups)[kGroups]) {
#pragma unroll
    for (int half = kGroups / 2; half > 0; half /= 2) {
      const bool upper = lane_index() & 4 * half;
      STOKER_EACH(i, kGroups / 2) {
        if (i >= half) break;
        const float given = upper ? groups[i] : groups[half + i];
        const float kept = upper ? groups[half + i] : groups[i];
        groups[i] = kept + __shfl_xor_sync(0xffffffff, given, 4 * half);
      }
    }
    return groups[0];
  }

  float sums_[kTileColumns / kBoxColumns][2] = {};
};

}  // namespace stoker::kernels::sm90
