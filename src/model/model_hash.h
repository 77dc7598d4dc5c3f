#pragma once

#include <string>
#include <vector>

#include "model/model_config.h"

namespace stoker {

// Sixteen hex digits that name what this build computes for a config. They change when the model's
// code does, and depend on neither the device nor the precision.
std::string model_hash(const ModelConfig& config);

// By node. Two nodes with one hash compute the same, whichever models they are in.
std::vector<uint64_t> node_hashes(const TracedModel& model);

}  // namespace stoker
