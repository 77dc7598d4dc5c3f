#pragma once

#include <optional>

#include "compile/graph.h"

namespace stoker {

// The first and the last node that touch a temporary.
struct Lifetime {
  size_t first, last;
};

// By buffer. Absent for the regions, and for temporaries that nothing touches.
std::vector<std::optional<Lifetime>> lifetimes(const Graph& graph);

}  // namespace stoker
