#include <algorithm>
#include <utility>

#include "graph/passes/passes.h"

namespace stoker {
namespace {

void append_chunk(Graph& graph, const op::HeadLoss& head, int64_t first, int64_t rows) {
  const Value x = head.x.row_range(first, rows);
  op::CrossEntropy loss = head.loss;
  loss.logits = graph.linear("head", x, {head.weight});
  loss.targets = loss.targets.row_range(first, rows);
  loss.row_loss = loss.row_loss.row_range(first, rows);
  graph.append(loss);
  if (!head.d_x) return;
  graph.append(op::Matmul{.layout = MatmulLayout::tn,
                          .a = loss.logits,
                          .b = x,
                          .out = head.d_weight,
                          .accumulate = true},
               "head.d_weight");
  graph.append(op::Matmul{.layout = MatmulLayout::nn,
                          .a = loss.logits,
                          .b = head.weight,
                          .has_tiny_terms = true,
                          .out = head.d_x.row_range(first, rows)},
               "head.d_input");
}

}  // namespace

void chunk_loss(Graph& graph, const Target& target) {
  for (Node& node : std::exchange(graph.nodes, {})) {
    const auto* head = std::get_if<op::HeadLoss>(&node.op);
    if (head == nullptr) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    graph.enter(node.phase, node.layer);
    const int64_t rows = target.loss_chunk_rows(head->weight.rows);
    for (int64_t first = 0; first < head->x.rows; first += rows) {
      append_chunk(graph, *head, first, std::min(rows, head->x.rows - first));
    }
  }
}

}  // namespace stoker
