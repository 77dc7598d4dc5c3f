#include "ir/simplify.h"

#include <algorithm>

namespace stoker::ir {
namespace {

bool is_float_constant(const Node& node) { return node.op == Op::constant && !node.is_int; }

std::optional<Id> folded(Graph& graph, const Node& node) {
  const Node x = graph[node.in[0]], y = graph[node.in[1]];
  if (is_float_constant(x) && is_float_constant(y)) {
    const double value = node.op == Op::add   ? x.number + y.number
                         : node.op == Op::sub ? x.number - y.number
                         : node.op == Op::mul ? x.number * y.number
                                              : x.number / y.number;
    return graph.add({.number = value});
  }
  const double neutral = node.op == Op::add || node.op == Op::sub ? 0 : 1;
  const bool commutes = node.op == Op::add || node.op == Op::mul;
  if (is_float_constant(y) && y.number == neutral) return node.in[0];
  if (commutes && is_float_constant(x) && x.number == neutral) return node.in[1];
  if (node.op == Op::mul && node.in[0] == node.in[1] && !node.is_int) {
    return graph.add({Op::square, {node.in[0]}, node.shape});
  }
  return {};
}

std::optional<Id> simpler_slice(Graph& graph, Node slice) {
  Node whole = graph[slice.in[0]];
  if (whole.shape == slice.shape) return slice.in[0];
  if ((whole.op == Op::parameter || whole.op == Op::table) && whole.shape.rows == 1) {
    whole.a += slice.a;
    whole.shape = slice.shape;
    return graph.add(whole);
  }
  if (whole.op == Op::slice) {
    slice.in = whole.in;
    slice.a += whole.a;
    return graph.add(slice);
  }
  if (whole.op != Op::concat) return {};
  for (const Id part : whole.in) {
    if (slice.a >= 0 && slice.a + slice.shape.cols <= graph[part].shape.cols) {
      slice.in = {part};
      return graph.add(slice);
    }
    slice.a -= graph[part].shape.cols;
  }
  return {};
}

// Slices that are put back in their order.
std::optional<Id> rejoined(const Graph& graph, const Node& concat) {
  if (concat.in.size() == 1) return concat.in[0];
  int64_t next = 0;
  for (const Id id : concat.in) {
    const Node& part = graph[id];
    if (part.op != Op::slice || part.a != next || part.in != graph[concat.in[0]].in) return {};
    next += part.shape.cols;
  }
  const Id whole = graph[concat.in[0]].in[0];
  return graph[whole].shape == concat.shape ? std::optional(whole) : std::nullopt;
}

}  // namespace

std::optional<Id> simplified(Graph& graph, const Node& node) {
  const auto operand_if = [&](bool holds) {
    return holds ? std::optional(node.in[0]) : std::nullopt;
  };
  switch (node.op) {
    case Op::add:
    case Op::sub:
    case Op::mul:
    case Op::div:
      return folded(graph, node);
    case Op::slice:
      return simpler_slice(graph, node);
    case Op::concat:
      return rejoined(graph, node);
    case Op::row_sum:
    case Op::row_max:
    case Op::tile:
    case Op::pad:
    case Op::total:
      return operand_if(graph[node.in[0]].shape == node.shape);
    case Op::roll:
      return operand_if(node.b == 0);
    case Op::shift:
      return operand_if(node.a == 0);
    default:
      return {};
  }
}

}  // namespace stoker::ir
