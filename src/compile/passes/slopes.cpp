#include "compile/passes/slopes.h"

#include <numbers>

namespace stoker {

std::optional<std::vector<ir::Expr>> slope_of(ir::Expr y, size_t operand) {
  using ir::Expr;
  using enum ir::Op;
  using Factors = std::vector<Expr>;
  const auto number = [&](double value) { return ir::constant(*y.graph, value); };
  const Expr x = y.in(0);
  const bool first = operand == 0;
  // clang-format off
  switch (y.node().op) {
    case add: case round: case copy: return Factors{};
    case sub:     return first ? Factors{} : Factors{number(-1)};
    case mul:     return Factors{y.in(1 - operand)};
    case div:     return first ? Factors{1 / y.in(1)} : Factors{number(-1), y, 1 / y.in(1)};
    case max:     return Factors{first ? x > y.in(1) : 1 - (x > y.in(1))};
    case min:     return Factors{first ? x < y.in(1) : 1 - (x < y.in(1))};
    case select:  if (first) return {};
                  return Factors{operand == 1 ? where(x, 1.0, 0.0) : where(x, 0.0, 1.0)};
    case square:  return Factors{number(2), x};
    case abs:     return Factors{ir::sign(x)};
    case exp2:    return Factors{number(std::numbers::ln2), y};
    case expm1:   return Factors{y + 1};
    case log:     return Factors{1 / x};
    case tanh:    return Factors{1 - y * y};
    case sigmoid: return Factors{y, 1 - y};
    case erf:     return Factors{number(2 * std::numbers::inv_sqrtpi), ir::exp(-(x * x))};
    case sqrt:    return Factors{number(0.5), 1 / y};
    case rsqrt:   return Factors{number(-0.5), y, y, y};
    case sin:     return Factors{ir::cos(x)};
    case cos:     return Factors{number(-1), ir::sin(x)};
    default:      return {};
  }
  // clang-format on
}

}  // namespace stoker
