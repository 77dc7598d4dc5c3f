#pragma once

#include <functional>

#include "core/json.h"

namespace stoker::cli {

// Runs the kernel checks and benchmarks that suit the `gpus` of doctor's report, or with none a
// benchmark of the CPU. Each has its own process, so a kernel that crashes or hangs ends only that.
void run_trials(const Json& gpus, const std::function<void(const Json& trial)>& report);

// One line, for a person.
std::string outcome_of(const Json& trial);

}  // namespace stoker::cli
