#pragma once

#include <cstdint>

#include "kernels/generated/arguments.h"

// Hopper's copy engine. One thread starts a copy; a load reports its bytes to an mbarrier, and
// stores are awaited in groups. Coordinates count elements, innermost first. Outside the tensor,
// loads give zeros and stores do nothing. A map must be a __grid_constant__ kernel parameter.
namespace stoker::kernels::ptx {

// How long L2 should keep the lines that a copy touches. The values are createpolicy's results.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,
  last = 0x14F0000000000000,
};

__device__ __forceinline__ void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, int x,
                                         int y, Eviction eviction = Eviction::normal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t to, const TensorMap& map, uint32_t barrier, int x,
                                         int y, int z, int w,
                                         Eviction eviction = Eviction::normal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Each block whose bit is set in `ranks` gets the box, and the bytes on its own barrier.
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const TensorMap& map,
                                                   uint32_t barrier, int x, int y, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"(ranks)
      : "memory");
}

// Brings a box into L2 only.
__device__ __forceinline__ void tma_prefetch(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
               "r"(y)
               : "memory");
}

__device__ __forceinline__ void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

__device__ __forceinline__ void tma_store(const TensorMap& map, uint32_t from, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
      "r"(from), "r"(x), "r"(y)
      : "memory");
}

__device__ __forceinline__ void tma_store(const TensorMap& map, uint32_t from, int x, int y, int z,
                                          int w, Eviction eviction = Eviction::normal) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3, %4, %5}], [%1], %6;" ::"l"(&map),
      "r"(from), "r"(x), "r"(y), "r"(z), "r"(w), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// The bulk forms move plain runs of bytes. Addresses and sizes are multiples of 16.
__device__ __forceinline__ void bulk_store(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void bulk_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Closes this thread's group of stores and additions.
__device__ __forceinline__ void tma_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the newest kPending groups have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all but the newest kPending groups have written global memory.
template <int kPending = 0>
__device__ __forceinline__ void tma_wait_written() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace stoker::kernels::ptx
