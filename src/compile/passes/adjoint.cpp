#include "compile/passes/adjoint.h"

#include <algorithm>
#include <map>
#include <utility>

namespace stoker {
namespace {

using ir::Expr;

Expr times(Expr so_far, Expr factor) {
  return !so_far ? factor : !factor ? so_far : so_far * factor;
}
Expr plus(Expr so_far, Expr term) { return so_far ? so_far + term : term; }

bool is_constant(const Expr& x) { return x.node().op == ir::Op::constant; }

bool is_reciprocal(const Expr& x, const Expr& of) {
  return x.node().op == ir::Op::div && x.in(1).id == of.id && is_constant(x.in(0)) &&
         x.in(0).node().number == 1;
}

// Of two terms with one seed: the factors that they share, times the sum of the rest.
Term merged(const Term& x, Term y) {
  Term result{x.seed};
  Expr own = constant(*x.seed.graph, 1), other = own;
  for (const Expr& factor : x.factors) {
    const auto twin = std::ranges::find(y.factors, factor.id, &Expr::id);
    if (twin == y.factors.end()) {
      own = own * factor;
    } else {
      result.factors.push_back(factor);
      y.factors.erase(twin);
    }
  }
  for (const Expr& factor : y.factors) other = other * factor;
  return result.times({own + other});
}

}  // namespace

Term Term::times(const std::vector<Expr>& more) const {
  Term result = *this;
  for (const Expr& factor : more) {
    const auto other = std::ranges::find_if(result.factors, [&](const Expr& one) {
      return is_reciprocal(one, factor) || is_reciprocal(factor, one) ||
             (is_constant(one) && is_constant(factor));
    });
    if (other == result.factors.end()) {
      result.factors.push_back(factor);
    } else if (is_constant(factor)) {
      *other = *other * factor;
    } else {
      result.factors.erase(other);
    }
  }
  return result;
}

Expr Term::value(ir::Shape shape) const {
  Expr narrow, by_column, full;
  for (const Expr& factor : factors) {
    const bool is_narrow = factor.cols() < shape.cols || factor.shape() == ir::Shape{};
    Expr& kind = is_narrow ? narrow : factor.shape().rows < 0 ? full : by_column;
    // Narrow factors of unlike groups may meet only at the full width.
    const bool fits =
        !kind || std::max(kind.cols(), factor.cols()) % std::min(kind.cols(), factor.cols()) == 0;
    kind = stoker::times(fits ? kind : broadcast(kind, shape), factor);
  }
  Expr product = seed;
  if (narrow && seed.cols() < shape.cols && seed.cols() % narrow.cols() == 0) {
    product = product * std::exchange(narrow, {});
  }
  product = stoker::times(stoker::times(product, by_column), full);
  return narrow ? broadcast(product, shape) * narrow : product;
}

Term collapse(const std::vector<Term>& terms, ir::Shape shape,
              const std::function<ir::Id(Expr)>& epoch) {
  std::vector<Term> by_seed;
  for (const Term& term : terms) {
    const auto same = std::ranges::find_if(
        by_seed, [&](const Term& other) { return other.seed.id == term.seed.id; });
    if (same == by_seed.end()) {
      by_seed.push_back(term);
    } else {
      *same = merged(*same, term);
    }
  }
  if (by_seed.size() == 1) return by_seed.front();

  // Terms that one kernel can make are added first, and then the kernels' sums in their order.
  std::map<ir::Id, Expr> by_epoch;
  for (const Term& term : by_seed) {
    const Expr value = broadcast(term.value(shape), shape);
    Expr& sum = by_epoch[epoch(value)];
    sum = plus(sum, value);
  }
  Expr total;
  for (const auto& [when, sum] : by_epoch) total = plus(total, sum);
  return {total};
}

}  // namespace stoker
