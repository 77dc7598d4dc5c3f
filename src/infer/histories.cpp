#include "infer/histories.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "ir/rewriter.h"
#include "model/builder.h"

namespace stoker {

using ir::Op;

std::optional<Histories> Histories::of(const ir::Graph& model, int64_t context) {
  Histories all;
  all.ids_ = all.take(DType::i32, context, 1);
  for (ir::Id id = 0; id < model.size(); ++id) {
    const ir::Node& node = model[id];
    if (node.op != Op::shift && !ir::is_scan(node.op)) continue;
    const ir::Node& operand = model[node.in[0]];
    if (node.op == Op::shift && node.a > 0 && node.a <= context) {
      const DType dtype = node.is_int ? DType::i64 : DType::f32;
      all.kept_.push_back({id, all.take(dtype, node.a + context, node.shape.cols)});
    } else if (node.op == Op::scan_match && operand.op == Op::input && operand.a == kTokensInput) {
      all.kept_.push_back({id, all.take(DType::i64, context, 1), node.a});
    } else {
      return std::nullopt;
    }
  }
  return all;
}

Value Histories::take(DType dtype, int64_t rows, int64_t cols) {
  const Value value = in_region(Region::cache, dtype, bytes_ / size_of(dtype), rows, cols);
  bytes_ += round_up(value.bytes(), 256);
  return value;
}

ir::Graph Histories::applied_to(const ir::Graph& model, int64_t count,
                                std::vector<Value>& bound) const {
  const auto bind = [&](Value value) {
    bound.push_back(value);
    return std::ssize(bound) - 1;
  };
  ir::Rewriter rewriter(model);
  std::vector<ir::Id> outputs;
  ir::Graph graph = rewriter.run([&](ir::Id id) {
    const ir::Node node = rewriter.translated(id);
    const auto kept = std::ranges::find(kept_, id, &Kept::node);
    if (kept == kept_.end()) return make(rewriter.to, node);
    if (node.op == Op::shift) {
      const int64_t later = bind(kept->rows.row_range(node.a, count));
      outputs.push_back(rewriter.to.add({Op::output, node.in, node.shape, later}));
    }
    if (count > 1) return make(rewriter.to, node);
    const int64_t now = bind(kept->rows.row_range(0, 1));
    return make(rewriter.to,
                {.op = Op::input, .shape = node.shape, .a = now, .is_int = node.is_int});
  });
  graph.roots.insert(graph.roots.end(), outputs.begin(), outputs.end());
  return graph;
}

void Histories::move_to(int64_t position, Graph& schedule) const {
  for (Node& node : schedule.nodes) {
    for (Value* value : operands_of(node.op).all()) {
      if (value->is_in(Region::cache)) *value = value->row_range(position, 1);
    }
  }
  const int64_t length = position + 1;
  for (const auto& [node, rows, longest] : kept_) {
    if (longest == 0) continue;
    const op::Match match{ids_.row_range(0, length), rows.row_range(0, length), length, longest};
    schedule.nodes.insert(schedule.nodes.begin(), {match});
  }
}

}  // namespace stoker
