#pragma once

#include "ir/graph.h"

namespace stoker {

// Whether sum_narrow_matmuls takes a parameter of this shape.
bool is_narrow_weight(ir::Shape weight);

}  // namespace stoker
