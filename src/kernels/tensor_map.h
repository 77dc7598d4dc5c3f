#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/generated/arguments.h"

namespace stoker::kernels {

struct TensorMapAxis {
  int64_t size = 0;
  int64_t stride = 0;  // in elements: 1 on the first axis, a multiple of 16 bytes on the others
  int box = 1;         // at most 256
};

// Axes go innermost first. Elements of 1, 2 and 4 bytes are taken as bytes, bf16 and f32, which
// matters to tma_add alone. In shared memory a box's rows are swizzled in spans of `swizzle_bytes`
// (32, 64 or 128, and at least a row's size), or plain for 0.
TensorMap make_tensor_map(const void* data, int element_bytes,
                          std::initializer_list<TensorMapAxis> axes, int swizzle_bytes = 128);

}  // namespace stoker::kernels
