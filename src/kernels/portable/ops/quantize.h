#pragma once

#include <span>

#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

// x is bf16. A transposed copy needs a multiple of 16 rows.
struct Quantize {
  Tensor x;
  Fp8Output fp8;
};

inline constexpr size_t kLargestQuantizeGroup = 32;
void quantize_group(std::span<const Quantize> members, cudaStream_t stream);

}  // namespace stoker::kernels
