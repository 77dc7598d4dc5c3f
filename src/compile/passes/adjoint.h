#pragma once

#include <functional>
#include <vector>

#include "ir/expr.h"

namespace stoker {

// Part of a node's gradient: something that flows backward, times values of the forward pass. They
// are kept apart for as long as possible. So a chain of scalar ops gives one product of slopes,
// which can be saved in place of its inputs, and what is constant along a row stays out of the
// row's sums.
struct Term {
  ir::Expr seed;
  std::vector<ir::Expr> factors;

  Term times(const std::vector<ir::Expr>& more) const;

  // The product, as part of the gradient of a node of that shape. It may be narrower.
  ir::Expr value(ir::Shape shape) const;
};

// One term for the sum of these. `epoch` says after which heavy op a value is known.
Term collapse(const std::vector<Term>& terms, ir::Shape shape,
              const std::function<ir::Id(ir::Expr)>& epoch);

}  // namespace stoker
