#pragma once

#include <cstdint>

// The warp-level matrix and copy instructions of sm_80 and every later card.
namespace stoker::kernels::ptx {

// Four 8 x 8 matrices of 16-bit values. Lane 4 r + c holds columns 2 c and 2 c + 1 of row r.
struct Fragment {
  uint32_t matrix[4];
};

// Lane 8 m + r gives the shared-memory address of row r of matrix m.
template <bool kTranspose = false>
__device__ __forceinline__ Fragment ldmatrix(uint32_t row_address) {
  Fragment f;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.matrix[0]), "=r"(f.matrix[1]), "=r"(f.matrix[2]), "=r"(f.matrix[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.matrix[0]), "=r"(f.matrix[1]), "=r"(f.matrix[2]), "=r"(f.matrix[3])
                 : "r"(row_address)
                 : "memory");
  }
  return f;
}

// sum (16 x 8) += a (16 x 16) * b (16 x 8), with bf16 operands.
__device__ __forceinline__ void mma(float (&sum)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.matrix[0]), "r"(a.matrix[1]), "r"(a.matrix[2]), "r"(a.matrix[3]), "r"(b0), "r"(b1));
}

// Starts a copy of 16 bytes into shared memory. Unless `present`, it reads nothing and writes
// zeros.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// Keeps the barrier's phase from ending until this thread's copies so far have arrived.
__device__ __forceinline__ void hold_until_copied(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace stoker::kernels::ptx
