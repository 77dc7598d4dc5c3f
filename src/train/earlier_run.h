#pragma once

#include "core/run_files.h"

namespace stoker {

enum class OldWeights : uint8_t { keep, discard };

// Clears a folder for a run that starts from its first step, and says so. What an earlier run
// recorded there moves to earlier_runs/1, /2 and so on.
void set_earlier_run_aside(const RunFiles& run, OldWeights weights);

}  // namespace stoker
