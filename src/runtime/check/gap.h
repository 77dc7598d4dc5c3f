#pragma once

#include <vector>

#include "compile/ops.h"
#include "core/tensor.h"

// How far a kernel's result is from a reference's.
namespace stoker {

// The gap between neighbouring numbers, as a share of their size.
double last_place(DType type);

// From a value's first element to its last, gaps between rows included.
int64_t span_bytes(Value value);

// A copy of a value on the host.
struct Snapshot {
  Value value;
  std::vector<std::byte> bytes;

  Snapshot() = default;
  Snapshot(Value of, const void* from);

  double at(int64_t row, int64_t col) const;
  bool is_finite() const;
};

// Euclidean lengths. Elements whose reference is not finite, or nearly not, are left out.
struct Gap {
  double size = 0;    // of the reference, or of what it added
  double error = 0;   // beyond each element's last place; infinite for a NaN
  double lean = 0;    // along the reference, last places included
  double chance = 0;  // the lean that rounding alone may have
};

// `before` is what both added to, or null. For integers, each element counts as 1.
Gap gap_between(const Snapshot& found, const Snapshot& reference, const Snapshot* before);

// The error, as a share of the size, that a GPU's arithmetic adds to the op's results.
double tolerance_of(const KernelOp& op);

}  // namespace stoker
