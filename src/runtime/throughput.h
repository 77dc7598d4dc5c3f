#pragma once

#include <optional>

#include "backend/device.h"
#include "compile/cost.h"
#include "model/flops.h"

namespace stoker {

// A device's dense rates. 0: not known, as on a CPU.
struct Peaks {
  double bf16_tflops = 0;
  double fp8_tflops = 0;
  double memory_gb_per_second = 0;
  bool measured = false;  // the card is not in the table: the rates are those of a large matmul
};

Peaks peaks_of(const GpuCard& card);

// Measures, and says so, when the card's peaks are not known.
Peaks peaks_of(Device& device);

struct Utilization {
  double mfu_percent = 0;
  double mfu_dense_percent = 0;
  double hfu_percent = 0;
};

// The time that the work would take at the peaks, FP8 work at its own, over the time it took.
std::optional<Utilization> utilization(const FlopCounts& flops, const Peaks& peaks,
                                       double tokens_per_second);

// The least time for that work: its arithmetic or its memory traffic, whichever is longer, at the
// rates that a card sustains.
std::optional<double> floor_ms(const Cost& cost, const Peaks& peaks);

}  // namespace stoker
