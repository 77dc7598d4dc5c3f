#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace stoker {

// Memory that outlives one run of a graph. All of a model's graphs share these regions.
enum class Region : uint8_t {
  master,      // f32 parameters
  weights,     // their bf16 copy, at the same element offsets; empty on the CPU
  gradients,   // f32, at the same element offsets
  optimizer,   // moments
  fp8_scales,  // an Fp8Scale for each FP8 tensor
  constants,   // the model's fixed tables
  io,          // what the host writes and reads around a run
  cache,       // keys and values, when sampling
};
inline constexpr int32_t kRegionCount = 8;

// A row-major matrix inside a buffer. Buffers below kRegionCount are the regions; the
// rest are one graph's temporaries. A default Value is an absent operand.
struct Value {
  int32_t buffer = -1;
  DType dtype = DType::f32;
  int64_t offset = 0;  // in elements
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from row to row; 0: there is no gap

  explicit operator bool() const { return buffer >= 0; }
  bool operator==(const Value&) const = default;

  int64_t pitch() const { return stride != 0 ? stride : cols; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }
  bool is_temporary() const { return buffer >= kRegionCount; }
  bool is_in(Region region) const { return buffer == static_cast<int32_t>(region); }

  Value view(int64_t first_element, int64_t new_rows, int64_t new_cols) const {
    return {buffer, dtype, offset + first_element, new_rows, new_cols};
  }
  Value row_range(int64_t first, int64_t count) const {
    return {buffer, dtype, offset + first * pitch(), count, cols, stride};
  }
  Value col_range(int64_t first, int64_t count) const {
    return {buffer, dtype, offset + first, rows, count, count == pitch() ? 0 : pitch()};
  }
};

inline Value in_region(Region region, DType dtype, int64_t offset, int64_t rows, int64_t cols) {
  return {static_cast<int32_t>(region), dtype, offset, rows, cols};
}

// FP8 copies of an op's result, which that op writes. Either copy may be absent.
struct Fp8Values {
  Value plain;
  Value transposed;
  Value scale;  // f32 (1, 2): an Fp8Scale

  explicit operator bool() const { return static_cast<bool>(scale); }
};

// An op's operands by role, absent ones included. Passes and the memory plan see only this.
struct Operands {
  std::vector<Value*> reads;
  std::vector<Value*> writes;   // every element is overwritten
  std::vector<Value*> updates;  // changed in place

  std::vector<Value*> all() const {
    std::vector<Value*> values = reads;
    values.insert(values.end(), writes.begin(), writes.end());
    values.insert(values.end(), updates.begin(), updates.end());
    return values;
  }
  Operands& with(Fp8Values& fp8) {
    writes.insert(writes.end(), {&fp8.plain, &fp8.transposed});
    updates.push_back(&fp8.scale);
    return *this;
  }

  Operands& with(const Operands& more) {
    reads.insert(reads.end(), more.reads.begin(), more.reads.end());
    writes.insert(writes.end(), more.writes.begin(), more.writes.end());
    updates.insert(updates.end(), more.updates.begin(), more.updates.end());
    return *this;
  }
};

}  // namespace stoker
