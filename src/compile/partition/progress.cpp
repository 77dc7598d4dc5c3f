#include "compile/partition/progress.h"

#include <algorithm>
#include <set>

namespace stoker::partitioning {

using ir::Id;
using ir::Op;

Progress::Progress(const ir::Graph& whole)
    : graph(whole), users(whole.users()), is_free(free_nodes(whole)), stored(whole.size()) {
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    Id latest = ir::is_heavy(node.op) || node.op == Op::barrier ? id : -1;
    for (const Id operand : node.in) latest = std::max(latest, epoch[operand]);
    epoch.push_back(latest);
    waiting_.push_back(static_cast<int32_t>(users[id].size()));
  }
  for (const Id root : graph.roots) ++waiting_[root];
  for (Id id = 0; id < graph.size(); ++id) {
    const Op op = graph[id].op;
    if (op == Op::parameter || op == Op::table || op == Op::input) mark_stored(id);
  }
}

void Progress::mark_stored(Id id) {
  if (stored[id]) return;
  if (waiting_[id] > 0) release_operands(id);
  stored[id] = true;
  for (const Id user : users[id]) {
    const ir::Node& view = graph[user];
    if ((view.op == Op::slice || view.op == Op::concat) &&
        std::ranges::all_of(view.in, [&](Id part) { return stored[part]; })) {
      mark_stored(user);
    }
  }
}

void Progress::release_operands(Id id) {
  for (const Id operand : std::set(graph[id].in.begin(), graph[id].in.end())) {
    if (--waiting_[operand] == 0 && !stored[operand]) release_operands(operand);
  }
}

bool Progress::must_be_stored(Id id) const {
  return std::ranges::any_of(users[id], [&](Id user) {
    const Op op = graph[user].op;
    return is_wanted(user) && (ir::is_heavy(op) || op == Op::slice || op == Op::concat ||
                               op == Op::pad || op == Op::shift || op == Op::gather ||
                               op == Op::barrier || (op == Op::scatter && graph[user].in[1] == id));
  });
}

}  // namespace stoker::partitioning
