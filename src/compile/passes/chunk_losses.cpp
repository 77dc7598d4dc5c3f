#include <algorithm>

#include "compile/lifetimes.h"
#include "compile/passes/passes.h"

namespace stoker {
namespace {

Value logits_of(const KernelOp& op) {
  if (const auto* loss = std::get_if<op::CrossEntropy>(&op)) return loss->logits;
  const auto* loss = std::get_if<op::OddsLoss>(&op);
  return loss != nullptr ? loss->odds : Value{};
}

// Whether it treats each token alone, and at most adds up what they give.
bool works_by_token(const Graph& graph, const KernelOp& op, int64_t tokens) {
  const auto is_by_token = [&](const Value* value) {
    return value->is_in(Region::io) ||
           (value->is_temporary() && graph.token_axis(value->buffer) != TokenAxis::none);
  };
  const auto reads_other_rows = [&](const Source& one) {
    return one.shift != 0 || (one.value.rows > 1 && !one.index && !is_by_token(&one.value));
  };
  KernelOp copy = op;
  if (!std::ranges::all_of(operands_of(copy).writes, is_by_token)) return false;
  for (const Body* body : bodies_of(copy)) {
    if (body->rows != tokens || body->find(Sink::Kind::scatter) != nullptr ||
        std::ranges::any_of(body->sources, reads_other_rows)) {
      return false;
    }
  }
  return logits_of(op) || std::holds_alternative<op::Matmul>(op) ||
         std::holds_alternative<op::Rows>(op);
}

// The nodes from the one that makes the logits to the last that reads them, or an FP8 copy of them.
Lifetime span_of(const Graph& graph, const std::vector<std::optional<Lifetime>>& lives,
                 Value logits) {
  Lifetime span = lives[logits.buffer].value();
  KernelOp last = graph.nodes[span.last].op;
  for (const Value* copy : operands_of(last).writes) {
    if (is_fp8(copy->dtype) && copy->size() == logits.size()) {
      span.last = std::max(span.last, lives[copy->buffer].value().last);
    }
  }
  return span;
}

bool overlap(Value x, Value y) {
  const auto first = [](Value value) { return value.offset * size_of(value.dtype); };
  const auto end = [&](Value value) {
    return first(value) + ((value.rows - 1) * value.pitch() + value.cols) * size_of(value.dtype);
  };
  return x.buffer == y.buffer && first(x) < end(y) && first(y) < end(x);
}

// Whether two nodes give the same results in either order. Gradients are only ever added to.
bool commute(Node one, Node other) {
  const Operands first = operands_of(one.op), second = operands_of(other.op);
  for (Value* x : first.all()) {
    for (Value* y : second.all()) {
      const bool both_read =
          std::ranges::count(first.reads, x) > 0 && std::ranges::count(second.reads, y) > 0;
      if (!both_read && !x->is_in(Region::gradients) && overlap(*x, *y)) return false;
    }
  }
  return true;
}

// The node, or if it has a scatter among other results, one node for those and one for the scatter.
std::vector<Node> with_scatter_apart(const Node& node) {
  const auto* rows = std::get_if<op::Rows>(&node.op);
  if (rows == nullptr || rows->body.sinks.size() == 1 ||
      rows->body.find(Sink::Kind::scatter) == nullptr) {
    return {node};
  }
  std::vector parts{node, node};
  for (const bool keeps_scatter : {false, true}) {
    std::erase_if(
        std::get<op::Rows>(parts[keeps_scatter ? 1 : 0].op).body.sinks,
        [&](const Sink& sink) { return (sink.kind == Sink::Kind::scatter) != keeps_scatter; });
  }
  return parts;
}

// A span's nodes in another order, in which those that need all the tokens at once stand outside
// it.
struct Reordered {
  std::vector<Node> before, within, after;
};

// Such a node, like the division that ends a mean, goes before the span if it can. Otherwise it
// goes after it, with all that depends on it.
Reordered reordered(const Graph& graph, Lifetime span, int64_t tokens) {
  Reordered order;
  std::vector<Node> all;
  for (size_t index = span.first; index <= span.last; ++index) {
    std::ranges::move(with_scatter_apart(graph.nodes[index]), std::back_inserter(all));
  }
  for (const Node& node : all) {
    const auto passes = [&](const std::vector<Node>& nodes) {
      return std::ranges::all_of(nodes, [&](const Node& other) { return commute(node, other); });
    };
    if (!passes(order.after)) {
      order.after.push_back(node);
    } else if (works_by_token(graph, node.op, tokens)) {
      order.within.push_back(node);
    } else {
      (passes(order.within) ? order.before : order.after).push_back(node);
    }
  }
  return order;
}

// Points the ops of one chunk at their tokens. What lives only within the span becomes that small.
class Chunk {
 public:
  Chunk(Graph& graph, const std::vector<std::optional<Lifetime>>& lives, Lifetime span,
        int64_t first, int64_t count)
      : graph_(&graph), lives_(&lives), span_(span), first_(first), count_(count) {}

  void narrow(KernelOp& op) {
    for (Value* value : operands_of(op).all()) *value = narrowed(*value);
    for (Body* body : bodies_of(op)) {
      body->rows = count_;
      body->first_row = first_;
    }
  }

 private:
  Value narrowed(Value value) {
    if (value.is_in(Region::io)) return value.row_range(first_, count_);
    const TokenAxis axis =
        value.is_temporary() ? graph_->token_axis(value.buffer) : TokenAxis::none;
    if (axis == TokenAxis::none) return value;
    const bool by_rows = axis == TokenAxis::rows;
    const Lifetime life = lives_->at(value.buffer).value();
    if (life.first < span_.first || life.last > span_.last) {
      return by_rows ? value.row_range(first_, count_) : value.col_range(first_, count_);
    }
    const Value whole = graph_->whole_temporary(value.buffer);
    Value& small = private_[value.buffer];
    if (!small) {
      small = graph_->temporary(by_rows ? count_ : whole.rows, by_rows ? whole.cols : count_,
                                whole.dtype, axis);
    }
    return by_rows ? small.col_range(value.offset, value.cols)
                   : small.row_range(value.offset / whole.cols, value.rows);
  }

  Graph* graph_;
  const std::vector<std::optional<Lifetime>>* lives_;
  Lifetime span_;
  int64_t first_, count_;
  std::map<int32_t, Value> private_;
};

}  // namespace

void chunk_losses(Graph& schedule, const Target& target) {
  for (size_t index = 0; index < schedule.nodes.size(); ++index) {
    const Value logits = logits_of(schedule.nodes[index].op);
    const int64_t rows = logits ? target.loss_chunk_rows(logits.cols) : 0;
    if (logits.rows <= rows) continue;

    const Lifetime whole = span_of(schedule, lifetimes(schedule), logits);
    const auto [before, within, after] = reordered(schedule, whole, logits.rows);
    Graph arranged = schedule;
    arranged.nodes.resize(whole.first);
    for (const auto* part : {&before, &within, &after}) {
      arranged.nodes.insert(arranged.nodes.end(), part->begin(), part->end());
    }
    arranged.nodes.insert(arranged.nodes.end(),
                          schedule.nodes.begin() + static_cast<ptrdiff_t>(whole.last + 1),
                          schedule.nodes.end());
    const std::vector<std::optional<Lifetime>> lives = lifetimes(arranged);
    const Lifetime span{whole.first + before.size(),
                        whole.first + before.size() + within.size() - 1};
    const Lifetime needed = span_of(arranged, lives, logits);
    if (needed.first < span.first || needed.last > span.last) continue;

    schedule = std::move(arranged);
    const auto first = schedule.nodes.begin() + static_cast<ptrdiff_t>(span.first);
    const auto end = schedule.nodes.begin() + static_cast<ptrdiff_t>(span.last + 1);
    std::vector<Node> chunks;
    for (int64_t row = 0; row < logits.rows; row += rows) {
      Chunk chunk(schedule, lives, span, row, std::min(rows, logits.rows - row));
      std::for_each(first, end,
                    [&](const Node& node) { chunk.narrow(chunks.emplace_back(node).op); });
    }
    schedule.nodes.insert(schedule.nodes.erase(first, end), chunks.begin(), chunks.end());
    index = span.first + chunks.size() - 1;
  }
}

}  // namespace stoker
