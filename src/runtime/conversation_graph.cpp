#include "runtime/conversation_graph.h"

#include <limits>

#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Op;

Expr input(ir::Graph& graph, ConversationInput number, const char* name, bool is_int) {
  return make(
      graph,
      {.op = Op::input, .shape = {ir::kTokens, 1}, .a = number, .is_int = is_int, .name = name});
}

}  // namespace

ir::Graph for_conversations(const ir::Graph& model) {
  ir::Rewriter rewriter(model);
  ir::Graph& graph = rewriter.to;
  const auto starts = [&] { return input(graph, kStartsInput, "starts", true); };
  return rewriter.run([&](ir::Id id) {
    const ir::Node& old = model[id];
    if (old.op == Op::index && model[old.in[0]].op == Op::position) {
      return as_index(position(graph) - starts(), old.a);
    }
    ir::Node node = rewriter.translated(id);
    if (old.op == Op::attention) {
      constexpr size_t kFirstKeys = 3;
      const Expr first =
          old.in.size() > kFirstKeys ? maximum(starts(), rewriter[old.in[kFirstKeys]]) : starts();
      node.in.resize(kFirstKeys);
      node.in.push_back(as_index(first, std::numeric_limits<int32_t>::max()).id);
    }
    const Expr made = make(graph, node);
    if (id != model.roots.front()) return made;
    return made * input(graph, kLossWeightsInput, "loss_weights", false);
  });
}

}  // namespace stoker
