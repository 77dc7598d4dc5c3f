#pragma once

#include "kernels/gemm.h"
#include "kernels/sm90/gemm/tiles.h"
#include "kernels/tensor_map.h"

// What the host side of both Hopper matmuls shares.
namespace stoker::kernels::sm90 {

inline int cluster_count() { return multiprocessor_count() / kClusterBlocks; }

// Boxes of `box_rows` rows of 128 bytes.
inline TensorMap operand_map(const Tensor& matrix, int box_rows) {
  const int bytes = static_cast<int>(size_of(matrix.dtype));
  return make_tensor_map(
      matrix.data, bytes,
      {{matrix.cols, 1, kRowBytes / bytes}, {matrix.rows, matrix.pitch(), box_rows}});
}

}  // namespace stoker::kernels::sm90
