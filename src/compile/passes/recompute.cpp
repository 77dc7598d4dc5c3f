#include <algorithm>
#include <set>

#include "compile/passes/passes.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Id;
using ir::Op;

// Gives the backward pass its own copies of forward nodes. A barrier stands where they read what
// was saved, so that they are computed late and not taken for the originals.
class Repeater {
 public:
  explicit Repeater(const ir::Graph& graph)
      : graph_(graph), rewriter_(graph), users_(graph.users()), is_free_(free_nodes(graph)) {}

  ir::Graph run(Recompute level) {
    return rewriter_.run([&](Id id) {
      const ir::Node& old = graph_[id];
      ir::Node node = rewriter_.translated(id);
      if (old.origin.phase != Phase::backward || old.origin.layer < 0) return rewriter_.copy(id);
      if (level == Recompute::layers) {
        const auto in_layer = [&](Id other) {
          const ir::Origin& origin = graph_[other].origin;
          return origin.layer == old.origin.layer &&
                 (origin.phase == Phase::forward || is_forward_result(other));
        };
        for (size_t operand = 0; operand < old.in.size(); ++operand) {
          if (in_layer(old.in[operand])) node.in[operand] = repeated(old.in[operand], in_layer);
        }
      } else if (is_weight_gradient(old) && is_kept_only_for_weights(old.in[1])) {
        const std::set<Id> cone = cone_of(old.in[1]);
        node.in[1] = repeated(old.in[1], [&](Id other) { return cone.contains(other); });
      }
      rewriter_.to.origin = old.origin;
      return make(rewriter_.to, node);
    });
  }

 private:
  static bool is_weight_gradient(const ir::Node& node) {
    return node.op == Op::matmul && node.a == static_cast<int64_t>(MatmulLayout::tn);
  }

  bool is_forward_result(Id id) const {
    return graph_[id].op == Op::result && graph_[graph_[id].in[0]].origin.phase == Phase::forward;
  }

  bool is_kept_only_for_weights(Id id) const {
    return ir::is_scalar(graph_[id].op) && std::ranges::all_of(users_[id], [&](Id user) {
             return graph_[user].origin.phase == Phase::forward || is_weight_gradient(graph_[user]);
           });
  }

  // The scalar ops that the forward pass does only for the sake of `top`.
  std::set<Id> cone_of(Id top) const {
    std::set<Id> cone{top};
    std::set<Id, std::greater<>> waiting(graph_[top].in.begin(), graph_[top].in.end());
    while (!waiting.empty()) {
      const Id id = waiting.extract(waiting.begin()).value();
      const auto is_inside = [&](Id user) {
        return cone.contains(user) || graph_[user].origin.phase != Phase::forward;
      };
      if (!ir::is_scalar(graph_[id].op) || !std::ranges::all_of(users_[id], is_inside)) continue;
      cone.insert(id);
      waiting.insert(graph_[id].in.begin(), graph_[id].in.end());
    }
    return cone;
  }

  Id repeated(Id id, const std::function<bool(Id)>& repeats) {
    if (is_free_[id]) return rewriter_[id].id;
    ir::Graph& to = rewriter_.to;
    const int32_t layer = to.origin.layer;
    if (!repeats(id)) {
      ir::Node barrier{Op::barrier, {rewriter_[id].id}, graph_[id].shape, layer};
      barrier.is_int = graph_[id].is_int;
      return to.add(barrier);
    }
    if (const auto known = copies_.find(id); known != copies_.end()) return known->second;
    ir::Node node = graph_[id];
    for (Id& operand : node.in) operand = repeated(operand, repeats);
    to.origin = {Phase::recompute, layer, node.origin.label};
    return copies_[id] = to.add(node);
  }

  const ir::Graph& graph_;
  ir::Rewriter rewriter_;
  std::vector<std::vector<Id>> users_;
  std::vector<bool> is_free_;
  std::map<Id, Id> copies_;
};

}  // namespace

ir::Graph recompute(const ir::Graph& graph, Recompute level) { return Repeater(graph).run(level); }

}  // namespace stoker
