#pragma once

#include <optional>
#include <vector>

#include "ir/expr.h"

namespace stoker {

// The factors of a scalar op's derivative by one of its operands. Absent where that is zero.
std::optional<std::vector<ir::Expr>> slope_of(ir::Expr y, size_t operand);

}  // namespace stoker
