#include "compile/sparse_gradients.h"

#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

struct Lookup {
  size_t node;
  Sink* sink;
};

std::vector<Lookup> lookups_of(const Parameter& table, Graph& pass) {
  const auto is_its_gradient = [&](const Value* value) {
    return value->is_in(Region::gradients) && value->offset >= table.offset &&
           value->offset < table.offset + table.size();
  };
  std::vector<Lookup> lookups;
  int64_t uses = 0;
  for (size_t node = 0; node < pass.nodes.size(); ++node) {
    uses += std::ranges::count_if(operands_of(pass.nodes[node].op).all(), is_its_gradient);
    for (Body* body : bodies_of(pass.nodes[node].op)) {
      for (Sink& sink : body->sinks) {
        if (sink.kind == Sink::Kind::scatter && is_its_gradient(&sink.to)) {
          lookups.push_back({node, &sink});
        }
      }
    }
  }
  if (uses != std::ssize(lookups)) {
    fail_input("the model does more with the table {} than look up its rows; make it an embedding",
               table.name);
  }
  return lookups;
}

Value take(Region region, int64_t& bytes, DType dtype, int64_t rows, int64_t cols) {
  const Value value = in_region(region, dtype, bytes / size_of(dtype), rows, cols);
  bytes += round_up(value.bytes(), 256);
  return value;
}

}  // namespace

std::vector<SparseGradient> make_gradients_sparse(Graph& pass, const Parameters& parameters,
                                                  Value pass_number, int64_t passes,
                                                  int64_t& gradient_bytes, int64_t& io_bytes) {
  std::vector<SparseGradient> gradients;
  std::multimap<size_t, Node, std::greater<>> to_insert;
  // All are found first, as the slots take up the offsets by which the tables are known.
  std::vector<std::pair<Parameter, std::vector<Lookup>>> tables;
  for (const Parameter& table : parameters.tables()) {
    tables.emplace_back(table, lookups_of(table, pass));
  }
  for (const auto& [table, lookups] : tables) {
    if (lookups.empty()) continue;
    const int64_t tokens = lookups.front().sink->keys.rows;
    const int64_t by_pass = std::ssize(lookups) * tokens, slots = passes * by_pass;
    if (slots > std::numeric_limits<int32_t>::max()) {
      fail_input("a step looks up {} too often; lower train.batch_tokens", table.name);
    }
    const SparseGradient& gradient = gradients.emplace_back(SparseGradient{
        table, take(Region::io, io_bytes, DType::i32, slots, 1),
        take(Region::gradients, gradient_bytes, DType::f32, slots, table.cols()), tokens});

    int64_t first = 0;
    for (const auto& [node, sink] : lookups) {
      const Value own = pass.temporary(tokens, 1, DType::i32);
      to_insert.emplace(node,
                        Node{op::Slots{sink->keys, pass_number, own, gradient.rows, first, by_pass},
                             pass.nodes[node].phase, pass.nodes[node].layer});
      sink->keys = own;
      sink->to = gradient.values;
      sink->overwrites = true;
      first += tokens;
    }
  }
  for (const auto& [before, node] : to_insert) {
    pass.nodes.insert(pass.nodes.begin() + static_cast<ptrdiff_t>(before), node);
  }
  return gradients;
}

void append_merge(Graph& graph, const SparseGradient& gradient) {
  if (gradient.rows.rows == gradient.segment) return;
  graph.append(
      op::MergeSlots{gradient.rows, gradient.values, gradient.segment, gradient.table.rows()},
      {Phase::update});
}

void append_squared_norm(Graph& graph, const SparseGradient& gradient, Value total) {
  const Value values = gradient.values;
  const ColumnMap each{values.cols};
  graph.append(
      op::Rows{{.rows = values.rows,
                .cols = values.cols,
                .sources = {{values}},
                .steps = {{ir::Op::input, {}, each, true}, {ir::Op::square, {0}, each, true}},
                .sinks = {{Sink::Kind::total, 1, total}},
                .labels = {"slots"},
                .picks = gradient.rows}},
      {Phase::update, -1, "grad_norm"});
}

}  // namespace stoker
