#include "compile/partition/fusion.h"

#include <algorithm>
#include <set>

#include "compile/partition/min_cut.h"

namespace stoker::partitioning {
namespace {

using ir::Id;
using ir::Op;

bool holds(const std::vector<Id>& ids, Id id) { return std::ranges::count(ids, id) > 0; }

bool can_follow(Op op) {
  return ir::is_scalar(op) || ir::is_reduction(op) || ir::is_sink(op) || op == Op::tile ||
         op == Op::roll;
}

}  // namespace

Fusion::Fusion(const Progress& progress, Placement& placement, ir::Shape shape, Id now,
               std::vector<Id> products)
    : progress_(progress),
      graph_(progress.graph),
      placement_(&placement),
      shape_(shape),
      now_(now),
      products_(products),
      trial_(graph_, progress.stored, placement, shape, products),
      core_(std::move(products)) {}

std::optional<BodyBuilder::Obstacle> Fusion::include(Id id) {
  if (const auto obstacle = trial_.compute(id)) return obstacle;
  if (!ir::is_reduction(graph_[id].op) || progress_.must_be_stored(id)) needed_ = id;
  for (const Id computed : trial_.computed()) {
    if (!progress_.is_free[computed] && computed != id) core_.push_back(computed);
  }
  if (!holds(trial_.loaded(), id) || !progress_.stored[id]) core_.push_back(id);
  for (const Id loaded : trial_.loaded()) {
    if (!progress_.is_free[loaded] && loaded != id) loaded_.push_back(loaded);
  }
  return {};
}

std::optional<Id> Fusion::grow(Id before) {
  std::set<Id> waiting;
  const auto follow = [&](Id id) {
    if (ir::is_sink(graph_[id].op) && !progress_.stored[id]) return;
    waiting.insert(progress_.users[id].begin(), progress_.users[id].end());
  };
  std::ranges::for_each(core_, follow);
  for (const Id loaded : loaded_) {
    if (graph_[loaded].shape == shape_) follow(loaded);
  }

  // One output may overwrite what another reads.
  if (needed_ && graph_[*needed_].op == Op::output &&
      graph_[*needed_].origin.phase == Phase::update) {
    waiting.insert(graph_.roots.begin(), graph_.roots.end());
  }

  const auto is_scatter = [&](Id id) { return graph_[id].op == Op::scatter; };
  bool scatters = std::ranges::any_of(core_, is_scatter);
  while (!waiting.empty()) {
    const Id id = waiting.extract(waiting.begin()).value();
    if (!can_follow(graph_[id].op) || !progress_.is_wanted(id) || progress_.epoch[id] > now_ ||
        holds(core_, id) || (scatters && is_scatter(id))) {
      continue;
    }
    if (const auto obstacle = trial_.compute(id)) {
      const Id blocker = obstacle->blocker;
      if (blocker >= 0 && progress_.epoch[blocker] < before) return blocker;
      continue;
    }
    scatters |= is_scatter(id);
    followers_.push_back(id);
    follow(id);
  }
  return {};
}

bool Fusion::joins_products() const {
  std::map<Id, int> reached{{products_[0], 1}, {products_[1], 2}};
  for (const Id id : followers_) {
    for (const Id operand : graph_[id].in) reached[id] |= reached[operand];
    if (reached[id] == 3) return true;
  }
  return false;
}

std::vector<Id> Fusion::members(size_t count, bool with_totals) const {
  // Where a reduction is left to a later kernel, that kernel reads all that the totals need anyway.
  const auto end = followers_.begin() + static_cast<ptrdiff_t>(count);
  const auto reduces = [&](Id id) { return ir::is_reduction(graph_[id].op); };
  with_totals &= std::any_of(followers_.begin(), end, reduces) ||
                 std::none_of(end, followers_.end(),
                              [&](Id id) { return reduces(id) && graph_[id].shape.cols == 1; });

  std::set<Id> taken(core_.begin(), core_.end());
  std::set<Id> terms;  // of sums that a later kernel takes, so that storing them gains nothing
  for (size_t index = count; index-- > 0;) {
    const Id id = followers_[index];
    if (graph_[id].op == Op::total && !with_totals) continue;
    const auto is_summed_later = [&](Id user) {
      return !progress_.is_wanted(user) || terms.contains(user) ||
             ((reduces(user) || graph_[user].op == Op::total || graph_[user].op == Op::scatter) &&
              !taken.contains(user));
    };
    const bool is_term =
        graph_[id].op == Op::mul || graph_[id].op == Op::square || graph_[id].op == Op::round;
    (is_term && std::ranges::all_of(progress_.users[id], is_summed_later) ? terms : taken)
        .insert(id);
  }
  return {taken.begin(), taken.end()};
}

// Storing costs a write and a read. A gather is dearer, since its rows come one by one.
int64_t Fusion::cost_of_reading(Id loaded) const {
  const bool is_gathered = graph_[loaded].op == Op::gather && !progress_.stored[loaded];
  return (is_gathered ? 3 : 1) * placement_->row_bytes(loaded);
}

// What later kernels need of the members they can compute again from the results.
std::vector<Id> Fusion::results_of(const std::vector<Id>& members) const {
  MinCut cut;
  std::map<Id, int32_t> vertices;
  for (const Id loaded : loaded_)
    cut.mark_start(vertices[loaded] = cut.add_vertex(cost_of_reading(loaded)));

  std::vector<Id> results, open;
  for (const Id id : members) {
    const ir::Node& node = graph_[id];
    if (id == needed_ || ir::is_sink(node.op) || progress_.must_be_stored(id)) {
      results.push_back(id);
      continue;
    }
    const int32_t vertex = vertices[id] = cut.add_vertex(2 * placement_->row_bytes(id));
    open.push_back(id);
    bool is_start = holds(products_, id) || ir::is_reduction(node.op);
    for (const Id operand : node.in) {
      if (vertices.contains(operand)) {
        cut.connect(vertices[operand], vertex);
      } else {  // repeating it later would mean reading one more matrix
        is_start |= graph_[operand].shape == shape_ && !progress_.is_free[operand] &&
                    !std::ranges::binary_search(members, operand);
      }
    }
    if (is_start) cut.mark_start(vertex);
    const auto comes_later = [&](Id user) {
      return progress_.is_wanted(user) && !std::ranges::binary_search(members, user);
    };
    if (std::ranges::any_of(progress_.users[id], comes_later)) cut.mark_end(vertex);
  }
  const std::vector<bool> is_cut = cut.solve();
  std::ranges::copy_if(open, std::back_inserter(results),
                       [&](Id id) { return static_cast<bool>(is_cut[vertices[id]]); });
  std::ranges::sort(results);
  return results;
}

std::optional<Fusion::Choice> Fusion::choose(
    const std::function<bool(const Body&)>& accepts) const {
  const bool has_totals =
      std::ranges::any_of(followers_, [&](Id id) { return graph_[id].op == Op::total; });
  std::set<std::vector<Id>> refused;
  for (size_t count = followers_.size() + 1; count-- > 0;) {
    for (const bool with_totals : {true, false}) {
      if (!with_totals && !has_totals) continue;
      std::vector<Id> results = results_of(members(count, with_totals));
      if (!refused.insert(results).second) continue;
      BodyBuilder builder(graph_, progress_.stored, *placement_, shape_, products_);
      for (const Id id : results) builder.finish(id);
      if (accepts(builder.body)) return Choice{std::move(builder.body), std::move(results)};
    }
  }
  return {};
}

}  // namespace stoker::partitioning
