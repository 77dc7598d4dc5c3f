#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/setup.h"

namespace stoker {

// One step's worth of the nodes that describe() gives the same name.
struct KernelTime {
  std::string name;
  std::string kernel;
  double launches = 0;
  double ms = 0;
  std::optional<double> floor_ms;
  double flops = 0;
  double bytes = 0;
};

struct StepBenchmark {
  std::vector<double> step_ms;  // of each step after the warm-up
  double first_step_seconds = 0;
  double first_loss = 0;
  double last_loss = 0;
  std::vector<KernelTime> kernels;  // the slowest first

  double mean_ms() const;
};

// Trains on Zipf-distributed tokens for a warm-up and then `seconds`, and at once, while the card
// is still hot, times a step or a few kernel by kernel.
StepBenchmark benchmark_steps(Config config, Runtime& runtime, double seconds);

}  // namespace stoker
