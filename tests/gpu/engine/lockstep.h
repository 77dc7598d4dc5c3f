#pragma once

#include <string>
#include <vector>

#include "runtime/run_plan.h"

namespace stoker::testing {

// Runs a step's schedules on the GPU one kernel at a time, and each kernel on the CPU too, from the
// same bits. The CPU rounds where the schedule does, so a result may differ only by the last place
// of its format. Gives a line for each result that differs by more.
std::vector<std::string> faults_in_lockstep(Device& gpu, const PlanRequest& request);

}  // namespace stoker::testing
