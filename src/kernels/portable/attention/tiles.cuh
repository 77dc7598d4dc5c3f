#pragma once

#include <cuda_bf16.h>

#include <bit>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/scalar.cuh"

// Matrices in global memory, shared memory and a warp's registers, and products between them.
namespace stoker::kernels::portable {

using ptx::fast_exp2;
using ptx::Fragment;
using ptx::kLog2E;
using ptx::pack_bf16;

inline constexpr int kLanes = 32;
inline constexpr int kChunk = 8;  // bf16 values in one 16-byte access

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kLanes); }

// The shuffle tells the compiler that a warp's lanes agree.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, thread_index() / kLanes, 0); }

// Calls body(0) ... body(kCount - 1), unrolled so that arrays stay in registers.
template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// One head's rows from some position to the end of the sequence.
struct GlobalRows {
  char* data;
  int stride_bytes;
  int count;

  __device__ GlobalRows(const HeadTensor& tensor, int batch, int head, int position, int length)
      : data(static_cast<char*>(tensor.data) +
             2 * (batch * tensor.batch_stride + head * tensor.head_stride +
                  position * tensor.position_stride)),
        stride_bytes(2 * static_cast<int>(tensor.position_stride)),
        count(length - position) {}

  __device__ void advance(int rows) {
    data += int64_t{rows} * stride_bytes;
    count -= rows;
  }

  template <typename T>
  __device__ T* at(int row, int column) const {
    return reinterpret_cast<T*>(data + int64_t{row} * stride_bytes + 2 * column);
  }
};

// Shares the 16-byte chunks of kRows rows among kThreads threads:
// visit(row, column, chunk, present), where rows past the sequence's end are not present.
template <int kRows, int kColumns, int kThreads, typename Visit>
__device__ __forceinline__ void for_each_chunk(const GlobalRows& rows, const Visit& visit) {
  constexpr int kThreadsPerRow = std::bit_ceil(unsigned{kColumns / kChunk});
  constexpr int kRowsPerPass = kThreads / kThreadsPerRow;
  const int row = static_cast<int>(threadIdx.x % kThreads / kThreadsPerRow);
  const int column = static_cast<int>(threadIdx.x % kThreadsPerRow * kChunk);
  if (column >= kColumns || (kRowsPerPass > kRows && row >= kRows)) return;
  char* chunk = rows.at<char>(row, column);
  unrolled<(kRows + kRowsPerPass - 1) / kRowsPerPass>([&](int pass) {
    visit(row + pass * kRowsPerPass, column, reinterpret_cast<uint4*>(chunk),
          pass * kRowsPerPass < rows.count - row);
    chunk += int64_t{kRowsPerPass} * rows.stride_bytes;
  });
}

// bf16 rows in shared memory. A row takes an odd number of chunks, so that the eight rows of an
// ldmatrix fall in different banks and every address is a base plus a constant.
template <int kColumns>
struct SharedTile {
  static constexpr int kRowBytes = 2 * (kColumns + kChunk);
  char* data;

  __device__ SharedTile from(int row, int column = 0) const {
    return {data + row * kRowBytes + 2 * column};
  }
  template <typename T>
  __device__ T* at(int row, int column) const {
    return reinterpret_cast<T*>(from(row, column).data);
  }
  __device__ uint32_t address(int row, int column) const {
    return static_cast<uint32_t>(__cvta_generic_to_shared(data)) + row * kRowBytes + 2 * column;
  }

  // The 16 x 16 block (i, j), with its four quarters listed downwards first or across first.
  template <bool kTranspose>
  __device__ Fragment downwards(int i, int j) const {
    const int lane = lane_index();
    return ptx::ldmatrix<kTranspose>(address(lane % 16, lane / 16 * 8) + 16 * i * kRowBytes +
                                     32 * j);
  }
  template <bool kTranspose>
  __device__ Fragment across(int i, int j) const {
    const int lane = lane_index();
    return ptx::ldmatrix<kTranspose>(address(lane / 16 * 8 + lane % 8, lane & 8) +
                                     16 * i * kRowBytes + 32 * j);
  }

  // As the left operand of a product.
  __device__ Fragment operator()(int m, int k) const { return downwards<false>(m, k); }

  // The whole block starts to copy kRows rows in. Those past the sequence's end become zeros.
  template <int kRows, int kThreads>
  __device__ void fetch(const GlobalRows& source) const {
    for_each_chunk<kRows, kColumns, kThreads>(
        source, [&](int row, int column, const uint4* chunk, bool present) {
          ptx::copy_async(address(row, column), chunk, present);
        });
  }
};

// A warp's bf16 matrix in registers, as the left operand of a product.
template <int kRows, int kColumns>
struct Operand {
  Fragment blocks[kRows / 16][kColumns / 16];

  __device__ const Fragment& operator()(int m, int k) const { return blocks[m][k]; }

  // The value that an Accumulator of this shape has at own(r, c).
  __device__ float own(int r, int c) {
    return __uint_as_float(c % 2 ? pair(r, c / 2) & 0xffff0000 : pair(r, c / 2) << 16);
  }

  // The pair n of this lane's row r, which starts at column 8 n + 2 (lane % 4).
  __device__ uint32_t& pair(int r, int n) { return blocks[r / 2][n / 2].matrix[n % 2 * 2 + r % 2]; }

  __device__ __forceinline__ void load(const GlobalRows& source) {
    unrolled<kRows / 8>([&](int r) {
      const int row = 8 * r + lane_index() / 4;
      const uint32_t* first = source.at<uint32_t>(row, lane_index() % 4 * 2);
      unrolled<kColumns / 8>(
          [&](int n) { pair(r, n) = row < source.count ? __ldg(first + 4 * n) : 0; });
    });
  }

  __device__ __forceinline__ void load(const SharedTile<kColumns>& tile) {
    unrolled<kRows / 16>(
        [&](int m) { unrolled<kColumns / 16>([&](int k) { blocks[m][k] = tile(m, k); }); });
  }

  __device__ __forceinline__ void store(const SharedTile<kColumns>& tile) {
    uint32_t* first = tile.template at<uint32_t>(lane_index() / 4, lane_index() % 4 * 2);
    unrolled<kColumns / 8>([&](int n) {
      unrolled<kRows / 8>([&](int r) { first[2 * r * tile.kRowBytes + 4 * n] = pair(r, n); });
    });
  }

  // Passes through `scratch`, which only this warp may be using, so as to write whole rows.
  __device__ __forceinline__ void store(const GlobalRows& target,
                                        const SharedTile<kColumns>& scratch) {
    __syncwarp();
    store(scratch);
    __syncwarp();
    for_each_chunk<kRows, kColumns, kLanes>(target,
                                            [&](int row, int column, uint4* chunk, bool present) {
                                              if (present)
                                                *chunk = *scratch.template at<uint4>(row, column);
                                            });
  }
};

// A warp's fp32 matrix in registers. A lane holds kOwnRows rows, and kOwnColumns values of each.
template <int kRows, int kColumns>
struct Accumulator {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / 4;
  float blocks[kRows / 16][kColumns / 8][4] = {};

  __device__ static int row(int r) { return 8 * r + lane_index() / 4; }
  __device__ static int column(int c) { return c / 2 * 8 + c % 2 + lane_index() % 4 * 2; }
  __device__ float& own(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // visit(value, r, c) for each value that this lane holds.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
    unrolled<kOwnColumns>(
        [&](int c) { unrolled<kOwnRows>([&](int r) { visit(own(r, c), r, c); }); });
  }

  __device__ __forceinline__ Operand<kRows, kColumns> rounded(float factor = 1) {
    Operand<kRows, kColumns> result;
    unrolled<kOwnRows>([&](int r) {
      unrolled<kOwnColumns / 2>([&](int n) {
        result.pair(r, n) = pack_bf16(factor * own(r, 2 * n), factor * own(r, 2 * n + 1));
      });
    });
    return result;
  }

  // += left * right, over kDepth columns of `left`.
  template <int kDepth, typename Left, int kWidth>
  __device__ __forceinline__ void add_product(const Left& left, const SharedTile<kWidth>& right) {
    add<kDepth>(left, [&](int k, int n) { return right.template downwards<true>(k, n); });
  }

  // += left * right^T
  template <typename Left, int kDepth>
  __device__ __forceinline__ void add_dot_products(const Left& left,
                                                   const SharedTile<kDepth>& right) {
    add<kDepth>(left, [&](int k, int n) { return right.template across<false>(n, k); });
  }

 private:
  template <int kDepth, typename Left, typename Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
    unrolled<kDepth / 16>([&](int k) {
      Fragment a[kRows / 16];
      unrolled<kRows / 16>([&](int m) { a[m] = left(m, k); });
      unrolled<kColumns / 16>([&](int n) {
        const Fragment b = right(k, n);
        unrolled<kRows / 16>([&](int m) {
          ptx::mma(blocks[m][2 * n], a[m], b.matrix[0], b.matrix[1]);
          ptx::mma(blocks[m][2 * n + 1], a[m], b.matrix[2], b.matrix[3]);
        });
      });
    });
  }
};

}  // namespace stoker::kernels::portable
