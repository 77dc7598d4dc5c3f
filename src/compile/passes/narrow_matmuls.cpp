#include "compile/passes/narrow_matmuls.h"

#include "compile/passes/passes.h"
#include "ir/rewriter.h"

namespace stoker {

bool is_narrow_weight(ir::Shape weight) {
  // Tensor cores have no tile narrower than this, and a wider sum no longer fits one block.
  constexpr int64_t kNarrowestTile = 16;
  constexpr int64_t kMostWeights = 4096;
  const bool has_odd_inputs = weight.cols < kNarrowestTile && weight.cols != 8;
  return (weight.rows < kNarrowestTile || has_odd_inputs) &&
         weight.rows * weight.cols <= kMostWeights;
}

ir::Graph sum_narrow_matmuls(const ir::Graph& graph) {
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](ir::Id id) {
    const ir::Node& node = graph[id];
    if (node.op != ir::Op::matmul) return rewriter.copy(id);
    ir::Node weight = graph[node.in[1]];
    const auto [outputs, inputs] = weight.shape;
    if (weight.op != ir::Op::parameter || !is_narrow_weight(weight.shape)) return rewriter.copy(id);
    weight.shape = {1, outputs * inputs};
    return sum(tile(rewriter[node.in[0]], outputs * inputs) * make(rewriter.to, weight), inputs);
  });
}

}  // namespace stoker
