#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/kinds.h"
#include "ir/expr.h"
#include "model/model_config.h"
#include "model/parameters.h"
#include "optim/optim_config.h"

// How parameters are updated. To try a rule, write a function that gives each parameter its group,
// and set OptimConfig::grouping to it.
namespace stoker {

using ir::Expr;

// What a rule works with. It sees weights as a flat list, so it must treat each element alone.
class Update {
 public:
  // The numbers of the graph's inputs and outputs. States follow in both.
  enum Input : uint8_t { kWeights, kGradient, kSettings, kFirstState };

  explicit Update(int64_t cols);
  Update(const Update&) = delete;
  Update& operator=(const Update&) = delete;

  // A number for each weight that starts at 0 and is saved in checkpoints as "NAME.<parameter>".
  Expr state(const std::string& name);
  // Gives `value`, and keeps it for the next step.
  Expr set(Expr state, Expr value);

  // A number that can change from run to run without compiling anything.
  Expr setting(double value) { return ir::setting(graph, value); }

  ir::Graph graph;
  std::vector<std::string> states;

  Expr weights;
  Expr gradient;  // after clipping
  Expr step;      // from 1
  Expr progress;  // the share of the budget that is spent
  Expr schedule;  // what the group's rate is multiplied by
};

// Gives the new weights.
using Rule = std::function<Expr(Update&)>;

// Parameters that are trained alike. Groups with one name must be the same.
struct ParameterGroup {
  std::string name;
  Rule rule;
  // From the progress to Update::schedule. Without one, the run's own schedule holds.
  std::function<Expr(Expr progress)> schedule;
  // In place of a rule. It works on whole matrices.
  std::optional<MuonRule> muon;
  // From the progress to the most that the schedule may be. The run's warm-up then still holds.
  std::function<Expr(Expr progress)> ceiling;

  // What the group's rate is multiplied by.
  Expr schedule_in(const Update& update) const;
};

// `decay` is decoupled: weights shrink by rate * schedule * decay.
Rule adamw(double rate, double beta1, double beta2, double epsilon, double decay);

// AdamW without momentum or decay, so a row with no gradient has no reason to move.
Rule rmsprop(double rate, double beta2, double epsilon);

// A schedule that holds at 1, and falls linearly to `last` over the budget's last `warmdown`.
std::function<Expr(Expr)> trapezoid(double warmdown, double last);

MuonRule muon_rule(const OptimConfig& config);

// The groups that the optim.* keys describe: those of the model's family, which are one of these.
ParameterGroup preset_group(const Parameter& parameter, const OptimConfig& config,
                            const ModelConfig& model);
ParameterGroup group_by_role(const Parameter& parameter, const OptimConfig& config,
                             const ModelConfig& model);
ParameterGroup nanochat_group(const Parameter& parameter, const OptimConfig& config,
                              const ModelConfig& model);

}  // namespace stoker
