#pragma once

#include <string>

#include "model/model_config.h"

namespace stoker {

// Sixteen hex digits that name what this build computes for a config. They change when the model's
// code does, and depend on neither the device nor the precision.
std::string model_hash(const ModelConfig& config);

}  // namespace stoker
