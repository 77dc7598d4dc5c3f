#pragma once

#include <functional>

#include "ir/expr.h"

namespace stoker::ir {

// What a pass works with: the graph that it reads, and the one that it builds.
class Rewriter {
 public:
  explicit Rewriter(const Graph& old) : from(old), to(old.successor()), made_(old.size(), -1) {}

  // What an earlier node became.
  Expr operator[](Id old) { return {&to, made_[old]}; }

  // The node as it is, on what its operands became.
  Node translated(Id old) const;
  Expr copy(Id old) { return make(to, translated(old)); }

  // Replaces each live node, in order, by what `replace` gives, which has that node's origin.
  Graph run(const std::function<Expr(Id)>& replace);

  const Graph& from;
  Graph to;

 private:
  std::vector<Id> made_;
};

}  // namespace stoker::ir
