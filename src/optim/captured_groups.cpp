#include "optim/captured_groups.h"

#include <fmt/format.h>

#include <algorithm>

#include "model/captured.h"

namespace stoker {
namespace {

ParameterGroup own_group(const CapturedModel::Group& group, std::string name,
                         const OptimConfig& config) {
  const auto number = [&](const char* key, double otherwise) {
    const auto found = group.numbers.find(key);
    return found == group.numbers.end() ? otherwise : found->second;
  };
  if (group.optimizer == "frozen") return {std::move(name), [](Update& u) { return u.weights; }};
  if (group.optimizer == "muon") {
    MuonRule rule = muon_rule(config);
    rule.rate = static_cast<float>(number("lr", config.lr));
    return {.name = std::move(name), .muon = rule};
  }
  return {std::move(name), adamw(number("lr", config.lr), number("beta1", config.beta1),
                                 number("beta2", config.beta2), number("eps", config.epsilon),
                                 number("weight_decay", 0))};
}

}  // namespace

ParameterGroup captured_group(const Parameter& parameter, const OptimConfig& config,
                              const ModelConfig& model) {
  const CapturedModel& captured = *model.captured;
  for (size_t index = 0; index < captured.groups.size(); ++index) {
    if (std::ranges::count(captured.groups[index].parameters, parameter.name) == 0) continue;
    return own_group(captured.groups[index], fmt::format("group {}", index + 1), config);
  }
  // Some rates follow the width, and a module need not have taken that from model.width.
  ModelConfig actual = model;
  actual.tied_head = false;
  for (const CapturedModel::Block& block : captured.blocks) {
    if (block.parts.front().role == Role::head) actual.width = block.parts.front().cols();
  }
  return group_by_role(parameter, config, actual);
}

}  // namespace stoker
