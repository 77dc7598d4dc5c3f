#include <algorithm>
#include <set>
#include <utility>

#include "compile/passes/passes.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Id;
using ir::Op;

// Each matmul's slice of the weight must start and end on a whole unit of the copy engine.
constexpr int64_t kMatmulMultiple = 16;
// Tensor cores are fed 16 bytes at a time.
constexpr int64_t kAlignedColumns = 8;

bool has_aligned_rows(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  if (node.op == Op::barrier) return has_aligned_rows(graph, node.in[0]);
  if (node.op != Op::slice) return node.shape.cols % kAlignedColumns == 0;
  return node.a % kAlignedColumns == 0 && has_aligned_rows(graph, node.in[0]);
}

class Slicer {
 public:
  explicit Slicer(const ir::Graph& graph)
      : graph_(graph), rewriter_(graph), only_sliced_(graph.size()), computed_on_(graph.size()) {
    const std::vector<std::vector<Id>> users = graph.users();
    for (Id id = graph.size() - 1; id >= 0; --id) {
      const auto is_slicing = [&](Id user) {
        return graph[user].op == Op::slice || (ir::is_scalar(graph[user].op) && only_sliced_[user]);
      };
      only_sliced_[id] = !users[id].empty() && std::ranges::all_of(users[id], is_slicing);
      computed_on_[id] = std::ranges::any_of(users[id], [&](Id user) {
        return is_slicing(user) ? static_cast<bool>(computed_on_[user])
                                : graph[id].op == Op::slice && !ir::is_heavy(graph[user].op);
      });
    }
  }

  ir::Graph run() {
    return rewriter_.run([&](Id id) {
      const ir::Node& node = graph_[id];
      return node.op == Op::slice ? sliced(node.in[0], node.a, node.shape.cols)
                                  : rewriter_.copy(id);
    });
  }

 private:
  Expr sliced(Id id, int64_t first, int64_t cols) {
    ir::Node node = rewriter_.translated(id);
    const int64_t width = std::exchange(node.shape.cols, cols);
    // Heavy ops read slices in place, so splitting gains something only if a body follows.
    if (!only_sliced_[id] || !computed_on_[id] || cols == width) {
      return slice(rewriter_[id], first, cols);
    }
    if (node.op == Op::matmul && node.a == static_cast<int64_t>(MatmulLayout::nt) &&
        first % kMatmulMultiple == 0 && cols % kMatmulMultiple == 0) {
      node.b += first;
      return with_origin_of(id, node);
    }
    const auto keeps_groups = [&](Id operand) {
      const int64_t group = width / graph_[operand].shape.cols;
      return first / group == (first + cols - 1) / group ||
             (first % group == 0 && cols % group == 0);
    };
    if (!ir::is_scalar(node.op) || !std::ranges::all_of(graph_[id].in, keeps_groups)) {
      return slice(rewriter_[id], first, cols);
    }
    for (size_t operand = 0; operand < node.in.size(); ++operand) {
      const Id old = graph_[id].in[operand];
      const int64_t group = width / graph_[old].shape.cols;
      node.in[operand] = sliced(old, first / group, std::max<int64_t>(cols / group, 1)).id;
    }
    return with_origin_of(id, node);
  }

  Expr with_origin_of(Id old, const ir::Node& node) {
    rewriter_.to.origin = graph_[old].origin;
    return make(rewriter_.to, node);
  }

  const ir::Graph& graph_;
  ir::Rewriter rewriter_;
  std::vector<bool> only_sliced_, computed_on_;
};

}  // namespace

ir::Graph push_slices(const ir::Graph& graph) { return Slicer(graph).run(); }

ir::Graph align_operands(const ir::Graph& graph) {
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](Id id) {
    ir::Node node = rewriter.translated(id);
    ir::Graph& to = rewriter.to;
    if (node.op != Op::matmul && node.op != Op::attention && node.op != Op::attention_backward) {
      return rewriter.copy(id);
    }
    for (Id& operand : node.in) {
      if (to[operand].shape.cols % kAlignedColumns == 0 && !has_aligned_rows(to, operand)) {
        operand = to.add({Op::copy, {operand}, to[operand].shape});
      }
    }
    return make(to, node);
  });
}

ir::Graph own_concat_parts(const ir::Graph& graph) {
  std::set<Id> placed;
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op != Op::concat) return rewriter.copy(id);
    ir::Graph& to = rewriter.to;
    const bool is_aligned = std::ranges::all_of(
        node.in, [&](Id part) { return to[part].shape.cols % kAlignedColumns == 0; });
    for (Id& part : node.in) {
      const Op op = to[part].op;
      const bool is_gradient = op == Op::result && to[to[part].in[0]].op == Op::attention_backward;
      if (op == Op::quantize && !placed.insert(part).second) {
        ir::Node again = to[part];
        again.b = to.serial();
        part = to.add(again);
      } else if (op != Op::quantize && (!is_aligned || !(ir::is_scalar(op) || is_gradient) ||
                                        !placed.insert(part).second)) {
        part = to.add({Op::copy, {part}, to[part].shape, 0, to.serial()});
      }
    }
    return make(to, node);
  });
}

}  // namespace stoker
