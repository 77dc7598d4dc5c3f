// Spares the loss its pass over the logits. The head's matmul exponentiates them and sums each row
// in pieces. Dividing by a row's sum commutes with both gradients' matmuls, so it is done to their
// narrow sides instead: to the head's input, and within the final norm's gradient.
#include <algorithm>
#include <span>

#include "core/arithmetic.h"
#include "graph/passes/merge.h"

namespace stoker {
namespace {

// The nodes that chunk_loss makes for training, where none is in FP8.
struct Chunk {
  static constexpr size_t kNodes = 4;
  op::Matmul logits;
  op::CrossEntropy loss;
  op::Matmul d_weight, d_input;
};

std::optional<Chunk> chunk_at(std::span<const Node> nodes) {
  if (nodes.size() < Chunk::kNodes) return {};
  const auto* logits = std::get_if<op::Matmul>(&nodes[0].op);
  const auto* loss = std::get_if<op::CrossEntropy>(&nodes[1].op);
  const auto* d_weight = std::get_if<op::Matmul>(&nodes[2].op);
  const auto* d_input = std::get_if<op::Matmul>(&nodes[3].op);
  if (logits == nullptr || loss == nullptr || d_weight == nullptr || d_input == nullptr ||
      d_weight->a != loss->logits || d_input->a != loss->logits) {
    return {};
  }
  return Chunk{*logits, *loss, *d_weight, *d_input};
}

// The norm's gradient that alone reads the head's input gradient, or null.
op::NormBackward* sole_reader(const Dataflow& flow, std::vector<Node>& nodes, Value d_x) {
  const std::vector<Dataflow::Use>& uses = flow.uses(d_x);
  if (std::ranges::count(uses, true, &Dataflow::Use::reads) != 1) return nullptr;
  auto* norm = std::get_if<op::NormBackward>(&nodes[uses.back().node].op);
  return norm != nullptr && norm->d_out.buffer == d_x.buffer ? norm : nullptr;
}

bool append_fused(Graph& graph, const Target& target, Chunk chunk, op::NormBackward& norm,
                  std::span<const Node> nodes) {
  const op::CrossEntropy& loss = chunk.loss;
  const Value x = chunk.logits.a;
  const Value scores = graph.temporary(x.rows, 1, DType::f32);
  const Value sums = graph.temporary(ceil_div(loss.logits.cols, kOddsPerSum), x.rows, DType::f32);
  chunk.logits.odds = {scores, sums, loss.vocab, loss.cap};
  if (!target.can_fuse(chunk.logits)) return false;

  if (!norm.d_out_scales) norm.d_out_scales = graph.temporary(norm.d_out.rows, 1, DType::f32);
  const Value scales = norm.d_out_scales.row_range(chunk.d_input.out.offset / x.cols, x.rows);
  chunk.d_weight.b = graph.temporary_like(x);
  graph.enter(nodes[0].phase, nodes[0].layer);
  graph.append(op::TargetScores{x, chunk.logits.b, loss.targets, scores, loss.cap});
  graph.append(chunk.logits, nodes[0].label);
  graph.append(op::OddsLoss{loss.logits, sums, scores, loss.targets, loss.row_loss, scales,
                            loss.cap, loss.gradient_scale});
  graph.append(op::ScaleRows{x, scales, chunk.d_weight.b});
  graph.append(chunk.d_weight, nodes[2].label);
  graph.append(chunk.d_input, nodes[3].label);
  return true;
}

}  // namespace

void fuse_loss(Graph& graph, const Target& target) {
  const Dataflow flow(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (std::span<Node> rest = nodes; !rest.empty();) {
    const std::optional<Chunk> chunk = chunk_at(rest);
    op::NormBackward* norm = chunk ? sole_reader(flow, nodes, chunk->d_input.out) : nullptr;
    if (norm != nullptr && append_fused(graph, target, *chunk, *norm, rest)) {
      rest = rest.subspan(Chunk::kNodes);
      continue;
    }
    if (chunk) rest[1].remark = "for this card and shape, no faster kernel fuses it into matmul";
    graph.nodes.push_back(std::move(rest[0]));
    rest = rest.subspan(1);
  }
}

}  // namespace stoker
