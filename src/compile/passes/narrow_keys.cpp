#include <cmath>

#include "compile/passes/passes.h"
#include "ir/heads.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

// Where the zeros go changes no score, as long as q and k have them in the same places.
ir::Expr with_padded_heads(ir::Expr x, int64_t size, int64_t wide) {
  ir::Graph& graph = *x.graph;
  // Between the channels they take one kernel, and after them two for each head.
  if (wide % size == 0) return where(column(graph, x.cols() / size * wide) % (wide / size), 0, x);
  const ir::Expr zeros = broadcast(constant(graph, 0), {ir::kTokens, wide - size});
  std::vector<ir::Expr> parts;
  for (int64_t first = 0; first < x.cols(); first += size) {
    parts.insert(parts.end(), {slice(x, first, size), zeros});
  }
  return concat(parts);
}

}  // namespace

ir::Graph pad_narrow_keys(const ir::Graph& graph, int64_t length, const Target& target) {
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](ir::Id id) {
    const ir::Node& old = graph[id];
    if (old.op != ir::Op::attention) return rewriter.copy(id);
    const HeadLayout heads = head_layout(graph, old, length);
    if (heads.key_size == 0 || target.takes_narrow_keys(heads)) return rewriter.copy(id);

    ir::Node node = rewriter.translated(id);
    {
      const ir::Label label(rewriter.to, "pad_heads");
      const int64_t size = heads.key_size, wide = heads.head_size;
      // The kernel will divide the scores by the root of the padded size.
      const double gain = std::sqrt(static_cast<double>(wide) / static_cast<double>(size));
      node.in[0] = with_padded_heads(rewriter[old.in[0]] * gain, size, wide).id;
      node.in[1] = with_padded_heads(rewriter[old.in[1]], size, wide).id;
    }
    rewriter.to.origin.remark = "q and k are padded to the size of v";
    return make(rewriter.to, node);
  });
}

}  // namespace stoker
