#pragma once

#include "kernels/sm90/attention/tiles.cuh"

// The counters by which blocks take turns at a sum of dQ.
namespace stoker::kernels::hopper {

__device__ __forceinline__ int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Giving a turn away takes a fence, which lasts as long as a whole step. So the threads that carry
// dQ post their turns here, in shared memory, and a warp of its own gives away several at a time.
class TurnMailbox {
 public:
  __device__ void init(int writers) {
    for (Letter& letter : letters_) letter = 0;
    writers_ = writers;
  }

  // Counter `index` is to become `turn`, which is positive, after this thread's accesses so far.
  __device__ __forceinline__ void post(int index, int turn) {
    const Letter letter = Letter{static_cast<uint32_t>(index)} << 32 | static_cast<uint32_t>(turn);
    __threadfence_block();
    while (atomicCAS(letters_ + index % unsigned{kLetters}, 0, letter) != 0) {
    }
  }

  __device__ __forceinline__ void stop_posting() {
    __threadfence_block();
    atomicSub(&writers_, 1);
  }

  // Run by one whole warp, until the writers have stopped.
  __device__ __forceinline__ void deliver(int* counters) {
    constexpr int kPauseNanoseconds = 100;
    for (bool is_last = false; !is_last;) {
      is_last = warp_uniform(lane_index() == 0 ? atomicAdd(&writers_, 0) : 0) == 0;
      __threadfence_block();
      const Letter letter = lane_index() < kLetters ? atomicExch(letters_ + lane_index(), 0) : 0;
      if (!__any_sync(0xffffffff, letter != 0)) {
        __nanosleep(kPauseNanoseconds);
      } else if (letter != 0) {
        asm volatile("fence.acq_rel.gpu; st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(counters +
                                                                                    (letter >> 32)),
                     "r"(static_cast<int>(letter))
                     : "memory");
      }
    }
  }

 private:
  using Letter = unsigned long long;  // as CUDA's atomics spell it
  static constexpr int kLetters = 16;

  Letter letters_[kLetters];
  int writers_;
};

}  // namespace stoker::kernels::hopper
