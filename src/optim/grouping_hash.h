#pragma once

#include <string>

#include "model/model_config.h"
#include "optim/optim_config.h"

namespace stoker {

// Sixteen hex digits that name what the groups do to each parameter. For the Decoder's own it is
// empty, as the config's keys then say everything.
std::string grouping_hash(const OptimConfig& config, const ModelConfig& model);

}  // namespace stoker
