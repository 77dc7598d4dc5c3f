#pragma once

#include <array>
#include <cstddef>

#include "compile/body.h"

namespace stoker::cpu {

// Rows of floats, or of 64-bit integers. With a stride of 0, one row stands for all.
struct Rows {
  std::byte* data = nullptr;
  int64_t stride = 0;      // in bytes
  bool is_single = false;  // a row's one value stands for all its columns

  template <typename T>
  T* row(int64_t r) const {
    return reinterpret_cast<T*>(data + r * stride);
  }
};

// Whether `apply` takes single values as this step's operands.
inline bool takes_single_values(const Step& step) { return step.in.size() == 2; }

// A scalar op or a reduction on a block of rows. `out` has `width` columns, and so have a scalar
// op's operands. `on_ints` is whether its last operand holds integers.
void apply(const Step& step, bool on_ints, const std::array<Rows, 3>& in, Rows out, int64_t rows,
           int64_t width);

}  // namespace stoker::cpu
