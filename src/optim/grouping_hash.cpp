#include "optim/grouping_hash.h"

#include <fmt/format.h>

#include "core/checksum.h"
#include "model/builder.h"
#include "optim/rules.h"

namespace stoker {

std::string grouping_hash(const OptimConfig& config, const ModelConfig& model) {
  if (config.grouping == nullptr && model.family == Family::decoder) return "";
  const Grouping grouping = config.grouping != nullptr ? config.grouping : preset_group;
  const TracedModel traced = trace(model);
  Checksum sum;
  for (const Parameter& parameter : traced.parameters.list()) {
    const ParameterGroup group = grouping(parameter, config, model);
    if (group.muon) {
      const MuonRule& muon = *group.muon;
      sum.add(fmt::format("muon {} {} {}\n", muon.rate, muon.beta2, muon.iterations));
      // Stored hashes know only the three numbers above.
      if (muon.balance_rows || muon.fixed_norm || muon.norm_margin != MuonRule{}.norm_margin) {
        sum.add(fmt::format("{} {} {}\n", muon.norm_margin, muon.balance_rows, muon.fixed_norm));
      }
      if (group.schedule || group.ceiling) {
        Update update(1);
        update.set(update.weights, group.schedule_in(update));
        sum.add(to_string(update.graph));
      }
    } else if (group.rule) {
      Update update(1);
      update.schedule = group.schedule_in(update);
      update.set(update.weights, group.rule(update));
      sum.add(to_string(update.graph));
    }
  }
  return to_hex(sum.value());
}

}  // namespace stoker
