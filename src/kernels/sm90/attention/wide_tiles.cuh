#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/sm90/attention/launching.cuh"

// What the three kernels for heads over 128 do with tiles. In each, a block keeps one or two tiles
// resident in shared memory while tiles of 64 rows stream past them, and each of two warpgroups
// sums 64 rows of one result, which take half of its registers.
namespace stoker::kernels::hopper {

inline constexpr int kWideRows = 64;
inline constexpr int kWideWarps = 8;  // that multiply
inline constexpr int kWideThreads = 3 * kWarpgroup;

template <typename Visit>
void with_wide_kernel_size(const AttentionShape& shape, const Visit& visit) {
  if (shape.head_size <= 192) return visit.template operator()<192>();
  visit.template operator()<256>();
}

// The loading thread's or one multiplying warp's place in a ring of streamed tiles.
template <int kHeadSize, int kSlots>
class TileStream {
 public:
  static constexpr int kTileBytes = tile_bytes(kWideRows, kHeadSize);

  __device__ TileStream(unsigned char (&tiles)[kSlots][kTileBytes], Handover (&ring)[kSlots])
      : tiles_(shared_offset(tiles)), ring_(ring) {}

  __device__ uint32_t slot() const { return cursor_.slot; }

  // Returns the barrier of the tile, which also expects `extra_bytes` from the caller.
  __device__ __forceinline__ uint32_t load(const TensorMap& map, Place at, int extra_bytes = 0) {
    cursor_.wait_empty(ring_);
    const uint32_t full = ring_[slot()].full();
    mbarrier_arrive_expect(full, kTileBytes + extra_bytes);
    load_tile<kWideRows, kHeadSize>(tiles_ + slot() * kTileBytes, map, full, at);
    cursor_.advance();
    return full;
  }

  // Waits for the current tile, and returns its address.
  __device__ __forceinline__ uint32_t wait() const {
    cursor_.wait_full(ring_);
    return tiles_ + slot() * kTileBytes;
  }

  // ptxas moves a wait for products ahead of the arithmetic that should run under them, but not
  // ahead of a branch that needs its result. The tile has arrived, so this passes at once.
  __device__ __forceinline__ void wait_again_after(float never_negative) const {
    mbarrier_wait(ring_[slot()].full(), cursor_.lap ^ (never_negative < 0));
  }

  __device__ __forceinline__ void release() {
    warp_arrive(ring_[slot()].empty());
    cursor_.advance();
  }

  // Without the wait, the arrival could count towards the slot's previous tile.
  __device__ __forceinline__ void skip() {
    wait();
    release();
  }

 private:
  const uint32_t tiles_;
  Handover (&ring_)[kSlots];
  RingCursor<kSlots> cursor_;
};

// A warpgroup's 64 rows of a resident tile of kRows. Products with both operands in shared memory
// take all of its bandwidth, so the first kHeld channels are copied to spare registers.
template <int kHeadSize, int kRows, int kHeld>
class ResidentRows {
 public:
  // `warp` counts through the tile's rows.
  __device__ __forceinline__ ResidentRows(const unsigned char* tile, int warp)
      : rows_(shared_offset(tile) + warp / 4 * kWideRows * kPanelRowBytes) {
#pragma unroll
    for (int step = 0; step < kHeld / 16; ++step) {
      held_[step] = ldmatrix(fragment_address<kRows>(rows_ + warp % 4 * kWarpPanelBytes, step));
    }
  }

  // Starts the products of these rows with every row of a streamed tile.
  __device__ __forceinline__ void start_dot_products(float (&d)[kWideRows / 2],
                                                     uint32_t tile) const {
    const uint64_t a = wgmma_descriptor(rows_);
    const uint64_t b = wgmma_descriptor(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeld / 16; ++step) {
      wgmma_rs(d, held_[step].matrix, wgmma_advance(b, channel_step<kWideRows>(step)), step > 0);
    }
#pragma unroll
    for (int step = kHeld / 16; step < kHeadSize / 16; ++step) {
      wgmma_ss(d, wgmma_advance(a, channel_step<kRows>(step)),
               wgmma_advance(b, channel_step<kWideRows>(step)), step > 0);
    }
    wgmma_commit();
  }

 private:
  const uint32_t rows_;
  Fragment held_[kHeld / 16];
};

// Starts sums += factors * tile, for a streamed tile.
template <int kCount>
__device__ __forceinline__ void start_adding(float (&sums)[kCount],
                                             uint32_t (&factors)[kWideRows / 4], uint32_t tile) {
  wgmma_fence();
  start_weighted_sum<kWideRows>(sums, factors, tile, true);
  wgmma_commit();
}

// Word j of lane i becomes word i of lane j, among four neighbouring lanes.
__device__ __forceinline__ void transpose_among_four(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool is_high = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t taken =
          __shfl_xor_sync(0xffffffff, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? taken : words[low];
      words[low + bit] = is_high ? words[low + bit] : taken;
    }
  }
}

// A tensor of results. Shared memory has no room to stage them for TMA.
struct WideResult {
  HeadTensor tensor;
  int length, channels;

  WideResult(const HeadTensor& result, const AttentionShape& shape, int64_t size)
      : tensor(result), length(static_cast<int>(shape.length)), channels(static_cast<int>(size)) {}

  // Writes a warp's 16 rows, which start at `at`. A thread's upper and lower row each have a
  // factor.
  template <int kCount>
  __device__ __forceinline__ void write(Place at, const float (&values)[kCount], float upper,
                                        float lower) const {
    const int first_channel = lane_index() % 4 * 8;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int position = at.position + lane_index() / 4 + 8 * row;
      const float factor = row == 0 ? upper : lower;
      __nv_bfloat16* to = row_of(tensor, {position, at.head, at.batch}) + first_channel;
      const int room = position < length ? channels - first_channel : 0;
#pragma unroll
      for (int channel = 0; channel < 2 * kCount; channel += 32) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int first = channel / 2 + 4 * i + 2 * row;
          words[i] = pack_bf16(values[first] * factor, values[first + 1] * factor);
        }
        transpose_among_four(words);
        store_words_if(channel < room, to + channel, words);
      }
    }
  }

 private:
  // No branch, for store_if's reason.
  static __device__ __forceinline__ void store_words_if(bool wanted, void* to,
                                                        const uint32_t (&words)[4]) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int{wanted}),
        "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
};

}  // namespace stoker::kernels::hopper
