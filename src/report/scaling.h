#pragma once

#include <optional>
#include <string>

#include "formats/json_view.h"
#include "runtime/run_plan.h"

// What a plan for several ranks says of them. For one rank, these give and add nothing.
namespace stoker {

// Lines that follow plan_overview's. With a card whose peak is known, they include an estimate of
// the speed-up.
std::string ranks_overview(const RunPlan& plan, const std::optional<GpuCard>& card);

void add_rank_facts(const RunPlan& plan, const std::optional<GpuCard>& card, JsonObject& object);

}  // namespace stoker
