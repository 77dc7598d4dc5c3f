#include "ir/rewriter.h"

namespace stoker::ir {

Node Rewriter::translated(Id old) const {
  Node node = from[old];
  for (Id& operand : node.in) operand = made_[operand];
  return node;
}

Graph Rewriter::run(const std::function<Expr(Id)>& replace) {
  const std::vector<bool> live = from.live();
  for (Id id = 0; id < from.size(); ++id) {
    if (!live[id]) continue;
    to.origin = from[id].origin;
    made_[id] = replace(id).id;
  }
  for (const Id root : from.roots) to.roots.push_back(made_[root]);
  return std::move(to);
}

}  // namespace stoker::ir
