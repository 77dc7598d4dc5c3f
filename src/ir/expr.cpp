#include "ir/expr.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "core/error.h"
#include "core/kinds.h"

namespace stoker::ir {
namespace {

void require(bool holds, Op op, const std::vector<Expr>& operands, std::string_view need) {
  if (holds) return;
  std::string shapes;
  for (const Expr& operand : operands) {
    shapes += (shapes.empty() ? "" : " and ") + to_string(operand.shape());
  }
  const Origin& origin = operands.front().graph->origin;
  fail_input("the model's {} of {}{}{} needs {}", name_of(op), shapes,
             origin.label.empty() ? "" : " in " + origin.label,
             origin.layer < 0 ? "" : fmt::format(" in layer {}", origin.layer), need);
}

// An op that moves the elements of x, whatever their type.
Expr moved(Op op, Expr x, Shape shape, int64_t a = 0, int64_t b = 0) {
  return make(*x.graph, {op, {x.id}, shape, a, b, 0, x.node().is_int});
}

Expr reduced(Op op, Expr x, int64_t group) {
  if (group == 0) group = x.cols();
  require(group > 0 && x.cols() % group == 0, op, {x}, "a group that divides the columns");
  return moved(op, as_float(x), {x.shape().rows, x.cols() / group});
}

Expr along_sequence(Op op, Expr x, int64_t a) {
  require(x.shape().rows == kTokens, op, {x}, "a row for each token");
  return moved(op, x, x.shape(), a);
}

bool is_activation(Expr x) { return x.shape().rows == kTokens && !x.node().is_int; }

void require_weight_for(Op op, Expr x, Expr weight) {
  require(is_activation(x) && !weight.node().is_int && weight.shape().rows != kTokens &&
              weight.cols() == x.cols(),
          op, {x, weight}, "floats for each token, and a weight with as many columns");
}

}  // namespace

Graph& graph_of(const Expr& x) {
  if (!x) fail_input("the model uses an Expr that was never set");
  return *x.graph;
}

const Node& Expr::node() const { return graph_of(*this)[id]; }

Expr apply(Op op, const std::vector<Operand>& operands) {
  std::vector<Expr> given;
  for (const Operand& operand : operands) {
    if (operand.expr) given.push_back(operand.expr);
  }
  if (given.empty()) fail_input("the model's {} has only numbers for operands", name_of(op));
  Graph& graph = *given.front().graph;

  const size_t conditions = op == Op::select ? 1 : 0;
  const bool all_ints = std::all_of(operands.begin() + static_cast<ptrdiff_t>(conditions),
                                    operands.end(), [](const Operand& one) { return one.is_int; });
  const bool needs_ints = op >= Op::bit_xor && op <= Op::mod;
  require(all_ints || !needs_ints, op, given, "integers");
  const bool takes_ints = all_ints && (needs_ints || (op <= Op::select && op != Op::div));

  Node node{.op = op, .is_int = takes_ints && op != Op::less && op != Op::equal};
  for (const Operand& operand : operands) {
    const bool stays_int = takes_ints && node.in.size() >= conditions;
    if (operand.expr) {
      node.in.push_back(stays_int ? operand.expr.id : as_float(operand.expr).id);
    } else {
      node.in.push_back(stays_int ? graph.add({.a = operand.integer, .is_int = true})
                                  : constant(graph, operand.number).id);
    }
  }
  for (const Expr& one : given) {
    if (one.shape().rows != 1) node.shape.rows = one.shape().rows;
    node.shape.cols = std::max(node.shape.cols, one.cols());
  }
  for (const Expr& one : given) {
    require(one.shape().broadcasts_to(node.shape), op, given,
            "equal rows or a single one, and columns that divide the widest");
  }
  return make(graph, node);
}

Expr constant(Graph& graph, double value) { return make(graph, {.number = value}); }

Expr setting(Graph& graph, double value) {
  return make(graph, {.op = Op::setting, .b = graph.serial(), .number = value});
}

Expr table(Graph& graph, std::span<const float> values) {
  constexpr size_t kAlignment = 8;  // for vector loads
  if (values.empty()) fail_input("the model's table needs at least one column");
  const auto first = static_cast<int64_t>(graph.tables.size());
  graph.tables.insert(graph.tables.end(), values.begin(), values.end());
  graph.tables.resize((graph.tables.size() + kAlignment - 1) / kAlignment * kAlignment);
  return make(graph, {Op::table, {}, {1, std::ssize(values)}, first});
}

Expr position(Graph& graph) {
  return make(graph, {.op = Op::position, .shape = {kTokens, 1}, .is_int = true});
}

Expr column(Graph& graph, int64_t count) {
  if (count < 1) fail_input("the model asks for {} columns; it needs at least one column", count);
  return make(graph, {.op = Op::column, .shape = {1, count}, .is_int = true});
}

Expr exp(Expr x) { return exp2(x * std::numbers::log2e); }

Expr as_float(Expr x) {
  return x.node().is_int ? make(*x.graph, {Op::to_float, {x.id}, x.shape()}) : x;
}

Expr broadcast(Expr x, Shape shape) {
  require(x.shape().broadcasts_to(shape), Op::copy, {x}, "to divide " + to_string(shape));
  return x.shape() == shape ? x : moved(Op::copy, x, shape);
}

Expr sum(Expr x, int64_t group) { return reduced(Op::row_sum, x, group); }

Expr mean(Expr x, int64_t group) {
  return sum(x, group) * (1 / static_cast<double>(group == 0 ? x.cols() : group));
}

Expr largest(Expr x, int64_t group) { return reduced(Op::row_max, x, group); }

Expr total(Expr x) { return moved(Op::total, as_float(x), {1, x.cols()}); }

Expr tile(Expr x, int64_t cols) {
  require(cols > 0 && cols % x.cols() == 0, Op::tile, {x}, "a multiple of its columns");
  return moved(Op::tile, x, {x.shape().rows, cols});
}

Expr roll(Expr x, int64_t group, int64_t by) {
  require(group > 0 && x.cols() % group == 0, Op::roll, {x}, "a group that divides the columns");
  return moved(Op::roll, x, x.shape(), group, (by % group + group) % group);
}

Expr slice(Expr x, int64_t first, int64_t cols) {
  require(first >= 0 && cols > 0 && first + cols <= x.cols(), Op::slice, {x},
          fmt::format("columns {} to {} to exist", first, first + cols - 1));
  return moved(Op::slice, x, {x.shape().rows, cols}, first);
}

Expr pad(Expr x, int64_t first, int64_t cols) {
  require(first >= 0 && first + x.cols() <= cols, Op::pad, {x}, "room for all its columns");
  return moved(Op::pad, x, {x.shape().rows, cols}, first);
}

Expr concat(const std::vector<Expr>& parts) {
  if (parts.empty()) fail_input("the model's concat has no parts");
  Node node{.op = Op::concat, .shape = {parts.front().shape().rows, 0}};
  for (const Expr& part : parts) {
    require(part.shape().rows == node.shape.rows, Op::concat, parts, "equal rows");
    node.in.push_back(as_float(part).id);
    node.shape.cols += part.cols();
  }
  return make(*parts.front().graph, node);
}

Expr shift(Expr x, int64_t by) { return along_sequence(Op::shift, x, by); }
Expr running_sum(Expr x) { return along_sequence(Op::scan_sum, as_float(x), 0); }
Expr running_max(Expr x) { return along_sequence(Op::scan_max, as_float(x), 0); }

Expr scrambled(Expr x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

Expr uniform(Expr seeds, int64_t cols) {
  constexpr int64_t kBits = 24;
  Graph& graph = graph_of(seeds);
  const Expr stream =
      scrambled(seeds * (int64_t{1} << 32) + position(graph)) + (graph.serial() << 32);
  return (scrambled(stream + column(graph, cols)) >> (64 - kBits)) * (1.0 / (1 << kBits));
}

Match longest_match(Expr ids, int64_t longest) {
  constexpr int64_t kMostIds = std::numeric_limits<int32_t>::max();
  require(ids.shape() == Shape{kTokens, 1} && ids.node().is_int && longest > 0 && longest <= 1024,
          Op::scan_match, {ids}, "one integer for each token, and a length from 1 to 1024");
  const Expr both = along_sequence(Op::scan_match, as_index(ids, kMostIds), longest);
  return {both >> 32, both & kMostIds};
}

Expr as_index(Expr x, int64_t count) {
  require(count > 0 && count <= std::numeric_limits<int32_t>::max(), Op::index, {x},
          "a count that fits 32 bits");
  // An input that says how large it gets needs no clamping.
  const Node& node = x.node();
  if (node.op == Op::input && node.is_int && node.b > 0 && node.b <= count) return x;
  return make(*x.graph, {Op::index, {x.id}, x.shape(), count, 0, 0, true});
}

Expr gather(Expr table, Expr rows) {
  require(table.shape().rows != kTokens && rows.shape() == Shape{kTokens, 1}, Op::gather,
          {table, rows}, "a table of fixed size, and one row number for each token");
  const Expr index = as_index(rows, table.shape().rows);
  return make(*table.graph, {Op::gather, {as_float(table).id, index.id}, {kTokens, table.cols()}});
}

Expr matmul(Expr x, Expr weight, const std::string& name) {
  require_weight_for(Op::matmul, x, weight);
  return make(*x.graph, {.op = Op::matmul,
                         .in = {x.id, weight.id},
                         .shape = {kTokens, weight.shape().rows},
                         .a = static_cast<int64_t>(MatmulLayout::nt),
                         .name = name});
}

Expr attention(Expr q, Expr k, Expr v, int64_t head_size, int64_t window, Expr first_keys) {
  require(is_activation(q) && is_activation(k) && is_activation(v) && head_size > 0 &&
              v.cols() % head_size == 0 && k.cols() % (v.cols() / head_size) == 0 &&
              k.cols() <= v.cols() && q.cols() % k.cols() == 0 && window >= 0,
          Op::attention, {q, k, v},
          fmt::format("whole heads for each token, as many in k as in v, and a multiple of that in "
                      "q. Those of v have {} columns, and those of q and k at most that",
                      head_size));
  const Shape shape{kTokens, q.cols() / k.cols() * v.cols()};
  Node node{Op::attention, {q.id, k.id, v.id}, shape, head_size, window};
  if (first_keys) {
    require(first_keys.shape() == Shape{kTokens, 1}, Op::attention, {first_keys},
            "one first key for each token");
    // Kernels skip what lies before an earlier query's first key, and a query always sees itself.
    if (first_keys.node().op != Op::scan_max) {
      first_keys = running_max(minimum(first_keys, position(*q.graph)));
    }
    const Expr seen = minimum(first_keys, position(*q.graph));
    node.in.push_back(as_index(seen, std::numeric_limits<int32_t>::max()).id);
  }
  return make(*q.graph, node);
}

Expr as_targets(Expr targets, int64_t vocab) { return minimum(maximum(targets, -1), vocab - 1); }

Expr head_loss(Expr x, Expr weight, Expr targets, int64_t vocab, double cap) {
  require_weight_for(Op::head_loss, x, weight);
  require(vocab > 0 && vocab <= weight.shape().rows, Op::head_loss, {x, weight},
          "a row of the weight for each token id");
  require(targets.shape() == Shape{kTokens, 1} && targets.node().is_int, Op::head_loss, {targets},
          "one integer target for each token");
  if (targets.node().op != Op::input) targets = as_targets(targets, vocab);
  return make(*x.graph,
              {Op::head_loss, {x.id, weight.id, targets.id}, {kTokens, 1}, vocab, 0, cap});
}

}  // namespace stoker::ir
