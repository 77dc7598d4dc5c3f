#pragma once

#include <cstdint>

#include "core/dtype.h"

// Each FP8 tensor's scale follows the largest magnitude that it held in the step before. When that
// proves a poor guess, as in the first steps, the step runs again rather than train on it.
namespace stoker {

Fp8Scale first_fp8_scale(DType dtype, int64_t step_tokens);

struct AdaptedScale {
  Fp8Scale next;  // a power of two, with amax cleared
  bool was_poor;  // the values just seen were clipped badly or mostly lost below the range
};

AdaptedScale adapt_fp8_scale(Fp8Scale used, DType dtype);

}  // namespace stoker
