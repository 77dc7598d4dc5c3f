#pragma once

#include <optional>

#include "ir/graph.h"

namespace stoker::ir {

// A simpler node with the same value, if there is one. It may add to the graph.
std::optional<Id> simplified(Graph& graph, const Node& node);

}  // namespace stoker::ir
