#pragma once

#include "model/builder.h"

namespace stoker {

// Two more inputs, each (tokens, 1): the position at which a token's example starts, and the
// weight of its loss.
enum ConversationInput : uint8_t { kStartsInput = kModelInputs, kLossWeightsInput };

// Any model, for rows that hold several examples. Attention and learned positions start again with
// each. Rotary positions need no change, as only their differences count.
ir::Graph for_conversations(const ir::Graph& model);

}  // namespace stoker
