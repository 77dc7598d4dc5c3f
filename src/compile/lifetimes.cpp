#include "compile/lifetimes.h"

namespace stoker {

std::vector<std::optional<Lifetime>> lifetimes(const Graph& graph) {
  std::vector<std::optional<Lifetime>> lives(graph.buffer_count());
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    KernelOp op = graph.nodes[node].op;
    for (const Value* value : operands_of(op).all()) {
      if (!value->is_temporary()) continue;
      std::optional<Lifetime>& life = lives[value->buffer];
      life = Lifetime{life ? life->first : node, node};
    }
  }
  return lives;
}

}  // namespace stoker
