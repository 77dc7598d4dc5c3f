#include "optim/grouping_hash.h"

#include <fmt/format.h>

#include "core/checksum.h"
#include "model/builder.h"
#include "optim/rules.h"

namespace stoker {

std::string grouping_hash(const OptimConfig& config, const ModelConfig& model) {
  if (config.grouping == nullptr) return "";
  const TracedModel traced = trace(model);
  Checksum sum;
  for (const Parameter& parameter : traced.parameters.list()) {
    const ParameterGroup group = config.grouping(parameter, config, model);
    if (group.muon) {
      const auto& [rate, beta2, iterations] = *group.muon;
      sum.add(fmt::format("muon {} {} {}\n", rate, beta2, iterations));
    } else if (group.rule) {
      Update update(1);
      if (group.schedule) update.schedule = group.schedule(update.progress);
      update.set(update.weights, group.rule(update));
      sum.add(to_string(update.graph));
    }
  }
  return to_hex(sum.value());
}

}  // namespace stoker
