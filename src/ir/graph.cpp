#include "ir/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "ir/simplify.h"

namespace stoker::ir {

std::string to_string(const Shape& shape) {
  return fmt::format("({}, {})", shape.rows == kTokens ? "tokens" : std::to_string(shape.rows),
                     shape.cols);
}

Id Graph::add(Node node) {
  if (const std::optional<Id> simpler = simplified(*this, node)) return *simpler;
  const auto [entry, is_new] = ids_.try_emplace({node.op, node.in, node.shape, node.a, node.b,
                                                 std::bit_cast<uint64_t>(node.number), node.is_int},
                                                size());
  if (is_new) {
    node.origin = origin;
    nodes_.push_back(std::move(node));
  }
  return entry->second;
}

std::vector<bool> Graph::live() const {
  std::vector<bool> live(size());
  for (const Id root : roots) live[root] = true;
  for (Id id = size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    for (const Id operand : nodes_[id].in) live[operand] = true;
  }
  return live;
}

std::vector<std::vector<Id>> Graph::users() const {
  const std::vector<bool> is_live = live();
  std::vector<std::vector<Id>> users(size());
  for (Id id = 0; id < size(); ++id) {
    if (!is_live[id]) continue;
    for (const Id operand : nodes_[id].in) {
      if (users[operand].empty() || users[operand].back() != id) users[operand].push_back(id);
    }
  }
  return users;
}

Graph Graph::successor() const {
  Graph next;
  next.tables = tables;
  next.serials_ = serials_;
  return next;
}

std::vector<bool> free_nodes(const Graph& graph) {
  std::vector<bool> is_free(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool is_wide_input = node.op == Op::input && node.shape.rows == kTokens && !node.is_int;
    is_free[id] = !is_wide_input && !is_heavy(node.op) && !is_reduction(node.op) &&
                  !is_sink(node.op) && node.op != Op::gather &&
                  std::ranges::all_of(node.in, [&](Id in) { return is_free[in]; });
  }
  return is_free;
}

std::string to_string(const Graph& graph) {
  const std::vector<bool> live = graph.live();
  std::vector<std::string> names(graph.size());
  std::string text;
  int64_t lines = 0;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!live[id]) continue;
    if (node.op == Op::constant || node.op == Op::setting) {
      names[id] = node.is_int ? std::to_string(node.a) : fmt::format("{}", node.number);
      continue;
    }
    names[id] = fmt::format("%{}", lines++);
    std::string line = fmt::format("{} = {}", names[id], name_of(node.op));
    if (is_leaf(node.op) && !node.name.empty()) line += " " + node.name;
    for (const Id operand : node.in) line += " " + names[operand];
    if (node.a != 0 || node.b != 0) line += fmt::format(" [{}, {}]", node.a, node.b);
    if (node.number != 0) line += fmt::format(" [{}]", node.number);
    line += " " + to_string(node.shape);
    text += node.origin.label.empty() ? line : fmt::format("{:<60} # {}", line, node.origin.label);
    text += '\n';
  }
  return text;
}

}  // namespace stoker::ir
