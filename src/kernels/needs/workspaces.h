#pragma once

#include <algorithm>

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace stoker::kernels {

// What NVIDIA recommends for cuBLASLt on Hopper and later cards. Our own matmuls need no more.
inline constexpr int64_t kGemmWorkspaceBytes = 32 * kMiB;

// The most blocks that a kernel has when each writes partial sums of scalars.
inline constexpr int64_t kMostPartials = 2048;
inline constexpr int64_t kSumWorkspaceBytes = kMostPartials * sizeof(float);

inline int64_t sort_array_bytes(int64_t rows) { return round_up(rows * size_of(DType::i32), 256); }

// CUB's own answer needs a GPU. It takes two arrays and some counters, and checks that they fit.
inline int64_t sort_workspace_bytes(int64_t rows) { return 4 * sort_array_bytes(rows) + kMiB; }

inline constexpr int kNormParts = 64;  // blocks that share the norm of one of Muon's matrices
inline constexpr int kMuonPadding = 8;

// Tensors describe the first matrix of the batch.
struct MuonScratch {
  MuonScratch(int64_t count, int64_t rows, int64_t cols, void* memory) {
    const auto take = [&](DType dtype, int64_t height, int64_t width, int64_t copies) {
      const Tensor tensor{memory ? static_cast<char*>(memory) + bytes : nullptr, dtype, height,
                          width};
      bytes += round_up(tensor.bytes() * copies, 256);
      return tensor;
    };
    const int64_t height = round_up(rows, kMuonPadding), width = round_up(cols, kMuonPadding);
    const int64_t side = std::min(height, width);
    x = take(DType::bf16, height, width, count);
    next_x = take(DType::bf16, height, width, count);
    gram = take(DType::bf16, side, side, count);
    polynomial = take(DType::bf16, side, side, count);
    norm_parts = take(DType::f32, 1, kNormParts, count).as<float>();
    lines = take(DType::f32, 1, std::max(height, width), count).as<float>();
    cublas = take(DType::byte, 1, kGemmWorkspaceBytes, 1);
  }

  int64_t bytes = 0;
  Tensor x, next_x, gram, polynomial, cublas;
  float *norm_parts, *lines;
};

}  // namespace stoker::kernels
