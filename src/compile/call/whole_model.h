#pragma once

#include <optional>

#include "compile/call/outline.h"
#include "model/captured.h"

namespace stoker {

// Gives `model` the graph and the parameters of an outline whose inputs are the tokens, the
// targets, the weights and perhaps `seeds`. Each root is a loss: one for each token, or their mean
// over that many `tokens`. Throws InputError for a loss that depends on how tokens are batched.
void capture_whole(Outline outline, std::optional<int64_t> seeds, int64_t tokens,
                   CapturedModel& model);

}  // namespace stoker
