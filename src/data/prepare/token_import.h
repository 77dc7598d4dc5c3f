#pragma once

#include <vector>

#include "data/prepare/prepare.h"

namespace stoker {

// `prepare` for inputs that are token ids already: it copies them into shards.
PrepareSummary import_tokens(const PrepareOptions& options, const std::vector<Input>& inputs,
                             const std::vector<Input>& val_inputs);

}  // namespace stoker
