#pragma once

#include "ir/graph.h"

namespace stoker {

// The head_loss that predicts the next token. Throws InputError unless its weight is a parameter.
ir::Id first_head(const ir::Graph& model);

}  // namespace stoker
