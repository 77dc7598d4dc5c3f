#pragma once

#include "core/kinds.h"
#include "ir/graph.h"

namespace stoker::ir {

// Of an attention or its backward pass. The node holds only v's size; the rest follows from its
// operands' widths.
inline HeadLayout head_layout(const Graph& graph, const Node& attention, int64_t length) {
  const auto cols = [&](size_t operand) { return graph[attention.in[operand]].shape.cols; };
  const int64_t kv_heads = cols(2) / attention.a, key_size = cols(1) / kv_heads;
  return {cols(0) / key_size, kv_heads, attention.a, length, key_size < attention.a ? key_size : 0};
}

}  // namespace stoker::ir
