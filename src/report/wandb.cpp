#include "report/wandb.h"

#include <exception>
#include <string>

#include "core/log.h"
#include "core/spelling.h"

namespace stoker {

WandbLog::WandbLog(const RunFiles& run, int64_t steps_done)
    : helper_({"wandb", run.folder, std::to_string(steps_done)}, "train.wandb") {
  note("wandb    {}", trimmed(helper_.next_block()));
}

void WandbLog::finish() {
  try {
    helper_.lines();
  } catch (const std::exception& error) {
    note("warning: Weights & Biases may lack the end of this run: {}", error.what());
  }
}

}  // namespace stoker
