#pragma once

#include <vector>

#include "data/prepare/prepare.h"

namespace stoker {

// Takes records of conversations through the tokenizer's chat template into marked shards.
PrepareSummary prepare_conversations(const PrepareOptions& options, std::vector<Input> inputs,
                                     std::vector<Input> val_inputs);

}  // namespace stoker
