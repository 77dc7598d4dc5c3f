#pragma once

#include "kernels/sm90/gemm/boxes.cuh"

namespace stoker::kernels::sm90 {

// One box that an epilogue reads beside the product.
struct Side {
  DType type;
  int map;           // in GemmArguments::maps, or for a gather the word of its table
  int row;           // from the warp's first
  int column;        // from the tile's first
  int gather;        // which of the row indices it follows, or -1
  int cols, stride;  // of a gather's table
};

// One warp's boxes, which Plan::side numbers in the order of use. They pass through Plan::kSlots
// slots of shared memory. They are fetched during the main loop where possible, and the first
// Plan::kEarly move on to spare registers.
template <typename Plan>
class SideInputs {
 public:
  __device__ SideInputs(const GemmArguments& args, uint32_t slots, uint32_t barriers)
      : args_(args), slots_(slots), barriers_(barriers) {}

  __device__ void start_tile(int row, int column) {
    row_ = row;
    column_ = column;
    for (Box& box : early_) box = {};  // or the last tile's would be kept until they are replaced
    request(0, kSlots, kSlots + kPrefetched);
  }

  __device__ void during_stage(int stage) {
#pragma unroll
    for (int first = 0; first < kEarly; first += kSlots) {
      if (stage != args_.k_stages * (first / kSlots + 1) / (kEarlyRounds + 1)) continue;
      const int end = std::min(first + kSlots, int{kEarly});
#pragma unroll
      for (int box = first; box < end; ++box) early_[box] = read(box);
      refill(first, end);
    }
  }

  // Each box must be taken once, in order.
  __device__ Box take(int box) {
    if (box < kEarly) return early_[box];
    const Box taken = read(box);
    refill(box, box + 1);
    return taken;
  }

  // Lane i has the index of row i % 16 of block i / 16.
  int indices[Plan::kGathers > 0 ? Plan::kGathers : 1];

 private:
  static constexpr int kSlots = Plan::kSlots, kEarly = Plan::kEarly, kBoxes = Plan::kBoxes;
  static constexpr int kPrefetched = 4;  // boxes on their way to L2; more would evict each other
  static constexpr int kEarlyRounds = ceil_div(kEarly, kSlots);

  __device__ uint32_t slot(int box) const { return slots_ + box % kSlots * Plan::kSlotBytes; }
  __device__ uint32_t barrier(int box) const { return barriers_ + box % kSlots * 8; }

  // Asks for the boxes from `first` up to `end`, and for L2 those from `first_prefetched` on.
  __device__ __forceinline__ void request(int first, int end, int end_prefetched) const {
#pragma unroll
    for (int box = first; box < end && box < kBoxes; ++box) {
      if (Plan::side(box).gather >= 0) gather(box);
    }
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int box = first; box < end && box < kBoxes; ++box) {
      const Side side = Plan::side(box);
      if (side.gather >= 0) {
        ptx::mbarrier_arrive(barrier(box));
      } else {
        ptx::mbarrier_arrive_expect(barrier(box), box_bytes(side.type));
        ptx::tma_load(slot(box), args_.maps[side.map], barrier(box), column_ + side.column,
                      row_ + side.row);
      }
    }
#pragma unroll
    for (int box = first == 0 ? end : first + kPrefetched; box < end_prefetched && box < kBoxes;
         ++box) {
      const Side side = Plan::side(box);
      if (side.gather < 0) {
        ptx::tma_prefetch(args_.maps[side.map], column_ + side.column, row_ + side.row);
      }
    }
  }

  __device__ __forceinline__ void gather(int box) const {
    const Side side = Plan::side(box);
    const int piece = lane_index() % 8;  // of 16 bytes
    const int column = column_ + side.column + piece * 8;
    const bool exists = column < side.cols;
    const uint16_t* table = args_.body.at<const uint16_t>(side.map) + (exists ? column : 0);
#pragma unroll
    for (int first = 0; first < kBoxRows; first += 4) {
      const int row = first + lane_index() / 8;
      const int64_t index =
          __shfl_sync(0xffffffff, indices[side.gather], side.row / kPanelRows * kBoxRows + row);
      ptx::copy_async(slot(box) + ptx::swizzled_offset(row, piece), table + index * side.stride,
                      exists);
    }
    ptx::hold_until_copied(barrier(box));
    __syncwarp();
  }

  __device__ __forceinline__ Box read(int box) {
    ptx::mbarrier_wait(barrier(box), parities_ >> box % kSlots & 1);
    parities_ ^= 1 << box % kSlots;
    return is_fp8(Plan::side(box).type) ? load_fp8_box(slot(box)) : load_bf16_box(slot(box));
  }

  // Reuses the slots of the boxes from `first` up to `end`, which have just been read.
  __device__ __forceinline__ void refill(int first, int end) const {
    if (first + kSlots >= kBoxes) return;
    ptx::fence_async_shared();
    __syncwarp();
    request(first + kSlots, end + kSlots, end + kSlots + kPrefetched);
  }

  const GemmArguments& args_;
  uint32_t slots_, barriers_;
  uint32_t parities_ = 0;
  int row_ = 0, column_ = 0;
  Box early_[kEarly > 0 ? kEarly : 1];
};

}  // namespace stoker::kernels::sm90
