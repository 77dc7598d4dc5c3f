#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace stoker {

// A row-major matrix in host or device memory. It owns nothing, and an absent operand
// is one with no data.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from row to row; 0: there is no gap

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr int64_t pitch() const { return stride != 0 ? stride : cols; }
  constexpr int64_t size() const { return rows * cols; }
  constexpr int64_t bytes() const { return size() * size_of(dtype); }

  template <typename T>
  constexpr T* as() const {
    return static_cast<T*>(data);
  }
};

// FP8 copies of a kernel's result, written by that kernel. Either copy may be absent.
struct Fp8Output {
  Tensor plain;
  Tensor transposed;
  Fp8Scale* scale = nullptr;

  constexpr explicit operator bool() const { return scale != nullptr; }
};

}  // namespace stoker
