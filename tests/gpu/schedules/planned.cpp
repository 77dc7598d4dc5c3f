#include "gpu/schedules/planned.h"

#include "backend/gpu_plan/gpu_target.h"
#include "train/setup.h"

namespace stoker::testing {

Config Preset::config(const Arguments& changes) const {
  Arguments arguments = {model, "train.precision=" + precision,
                         "train.micro_batch=" + std::to_string(micro_batch)};
  arguments.insert(arguments.end(), shape.begin(), shape.end());
  arguments.insert(arguments.end(), changes.begin(), changes.end());
  return Settings::from_arguments(arguments).resolve();
}

Planned::Planned(const Config& config, const std::string& card_name) : card(card_named(card_name)) {
  PlanRequest request = plan_request(config, Purpose::training, card, card.memory_bytes);
  request.memory_bytes = 0;
  // target_for refuses a card that the build has no code for, but generating needs none.
  target = card.architecture == 90
               ? target_for(card, request.kernels())
               : std::make_unique<cuda::GpuTarget>(card, kernels::kPortableNeeds, false);
  plan = plan_run(request, *target);
}

std::vector<Node> Planned::nodes() const {
  std::vector<Node> all;
  for (const Schedule* schedule :
       {&plan.pass, &plan.measure, &plan.update, &plan.evaluate, &plan.refresh}) {
    all.insert(all.end(), schedule->graph.nodes.begin(), schedule->graph.nodes.end());
  }
  return all;
}

std::map<std::string, Node> Planned::sources() const {
  std::map<std::string, Node> all;
  for (const Node& node : nodes()) all.try_emplace(target->source_of(node.op), node);
  all.erase("");
  return all;
}

}  // namespace stoker::testing
