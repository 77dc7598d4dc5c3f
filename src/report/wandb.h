#pragma once

#include <cstdint>

#include "core/python.h"
#include "core/run_files.h"

namespace stoker {

// Has Python follow metrics.jsonl and log it to Weights & Biases, so that no step waits for that.
class WandbLog {
 public:
  // Returns once the W&B run is open, or throws why it is not.
  WandbLog(const RunFiles& run, int64_t steps_done);

  // Waits for the rest to be logged, once summary.json is written. A failure is only a warning.
  void finish();

 private:
  PythonHelper helper_;
};

}  // namespace stoker
