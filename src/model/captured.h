#pragma once

#include <functional>
#include <map>
#include <optional>

#include "model/builder.h"

namespace stoker {

// A PyTorch module as IR. A run's files hold it, so they need neither its code nor PyTorch.
struct CapturedModel {
  // Parameters that lie one below another, with zero rows after them.
  struct Block {
    std::vector<Parameter> parts;
    int64_t rows = 0;
  };

  // How some parameters are trained. What is absent follows the optim.* keys.
  struct Group {
    std::string optimizer;  // adamw, muon or frozen
    std::vector<std::string> parameters;
    std::map<std::string, double> numbers;  // lr, beta1, beta2, eps, weight_decay
  };

  bool is_traced() const { return !graph.roots.empty(); }
  Parameters parameters() const;

  std::map<std::string, std::string> settings;  // the module.* keys, without that prefix

  ir::Graph graph;  // its roots are each token's loss in training, and in evaluation
  std::vector<Block> blocks;
  std::vector<Group> groups;
  int64_t vocab = 0, context = 0;  // that it was traced for

  // The module's own starting values. Files do not keep them.
  std::function<std::vector<float>(const Parameter&)> start;
};

// The ModelConfig::definition of a config that has `captured`.
TracedModel captured_definition(const ModelConfig& config);

// As trace, for validation and sampling. It differs for a captured model with dropout, say.
TracedModel trace_for_evaluation(const ModelConfig& config);

// A line for each of the first ways in which a captured model differs from an earlier one.
std::string describe_changes(const ModelConfig& before, const ModelConfig& now);

}  // namespace stoker
