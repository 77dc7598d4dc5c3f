#pragma once

#include <span>

#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

// Each is f32 or bf16, without gaps. An absent `from` stands for zeros.
struct Conversion {
  Tensor from, to;
};

inline constexpr size_t kMostConversions = 96;

// to = from * *factor, in one launch. `factor` may be null, and `to` may be `from`.
void convert(std::span<const Conversion> members, const float* factor, cudaStream_t stream);

}  // namespace stoker::kernels
