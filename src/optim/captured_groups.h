#pragma once

#include "optim/rules.h"

namespace stoker {

// The OptimConfig::grouping of a captured model: its own groups, and otherwise group_by_role.
ParameterGroup captured_group(const Parameter& parameter, const OptimConfig& config,
                              const ModelConfig& model);

}  // namespace stoker
