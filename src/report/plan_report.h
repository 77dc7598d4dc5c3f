#pragma once

#include <string>

#include "formats/json_view.h"
#include "runtime/run_plan.h"

// A plan in words and in JSON. `target` is the one that it was made for.
namespace stoker {

const char* name_of(Recompute level);

// A few lines: the model, the step, the kernels and the memory.
std::string plan_overview(const RunPlan& plan, const Target& target, const std::string& device);

// A table of the kernels of one step, with what is fused into each and what could not be.
std::string plan_schedule(const RunPlan& plan, const Target& target);

// The source of each distinct generated kernel, under a line that starts with four slashes.
std::string plan_sources(const RunPlan& plan, const Target& target);

// Adds the overview's facts.
void add_plan_facts(const RunPlan& plan, const Target& target, JsonObject& object);

std::vector<JsonObject> schedule_json(const RunPlan& plan, const Target& target);

}  // namespace stoker
