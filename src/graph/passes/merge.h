#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "graph/dataflow.h"
#include "graph/target.h"

namespace stoker {

// The one rewrite behind every fusion. For each Consumer whose `link` operand was last written by
// a Producer, `combine(producer, consumer, is_shared)` may return one op that does the work of
// both; `is_shared` says that something else reads the link too. That op takes the producer's
// place if the target has a kernel for it.
template <typename Producer, typename Consumer, typename Link, typename Combine>
void merge_by(Graph& graph, const Target& target, Link link, Combine combine) {
  const Dataflow flow(graph);
  std::vector<bool> merged(graph.nodes.size());
  for (size_t late = 0; late < graph.nodes.size(); ++late) {
    const auto* consumer = std::get_if<Consumer>(&graph.nodes[late].op);
    if (consumer == nullptr || !std::invoke(link, *consumer).is_temporary()) continue;
    const Value value = std::invoke(link, *consumer);
    const std::optional<size_t> early = flow.last_writer(value, late);
    if (!early || merged[*early] || value != graph.whole_temporary(value.buffer)) continue;
    const auto* producer = std::get_if<Producer>(&graph.nodes[*early].op);
    if (producer == nullptr || !flow.can_move_up(*consumer, late, *early)) continue;

    std::optional<Op> fused = combine(*producer, *consumer, flow.read_after(value, *early, late));
    if (!fused) continue;
    if (target.can_fuse(*fused)) {
      graph.nodes[*early].op = std::move(*fused);
      merged[late] = true;
    } else {
      graph.nodes[late].remark =
          std::string("no kernel for this card and shape fuses it into ") + Producer::kName;
    }
  }
  size_t index = 0;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (!merged[index++]) graph.nodes.push_back(std::move(node));
  }
}

template <typename Producer, typename Consumer, typename Combine>
void merge(Graph& graph, const Target& target, Value Consumer::* link, Combine combine) {
  merge_by<Producer, Consumer>(graph, target, link, combine);
}

// The parts of fuse(), in the order that they run.
void fuse_loss(Graph& graph, const Target& target);
void fuse_embedding_norm(Graph& graph);
void fuse_matmuls(Graph& graph, const Target& target);
void fuse_norms(Graph& graph, const Target& target);
void fuse_biases(Graph& graph, const Target& target);
void fuse_casts(Graph& graph, const Target& target);
void fuse_norms_into_matmuls(Graph& graph, const Target& target);
void fuse_attention(Graph& graph, const Target& target);

}  // namespace stoker
