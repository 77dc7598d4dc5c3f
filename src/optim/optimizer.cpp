#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <span>

#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "optim/rules.h"

namespace stoker {
namespace {

ParameterGroup group_of(const Parameter& parameter, const OptimConfig& config,
                        const ModelConfig& model) {
  ParameterGroup group =
      (config.grouping != nullptr ? config.grouping : preset_group)(parameter, config, model);
  if (group.muon ? parameter.shape.size() != 2 : !group.rule) {
    fail_input("the group '{}' cannot update {}; give it a rule, or for a matrix Muon", group.name,
               parameter.name);
  }
  if (group.muon && (group.rule || parameter.role == Role::table)) {
    fail_input("the group '{}' has Muon, which takes neither a rule nor a table; reset its muon",
               group.name);
  }
  return group;
}

// A rule's rows are an arbitrary cut of the flat weights.
bool treats_each_alone(const ir::Graph& rule) {
  for (ir::Id id = 0; id < rule.size(); ++id) {
    const ir::Op op = rule[id].op;
    const bool is_number = rule[id].shape == ir::Shape{};
    if (!is_scalar(op) && !is_number && op != ir::Op::input && op != ir::Op::output) return false;
  }
  return true;
}

// Gives the new weights.
Expr trace_rule(const ParameterGroup& group, Update& update) {
  update.schedule = group.schedule_in(update);
  const Expr result = broadcast(group.rule(update), update.weights.shape());
  if (!treats_each_alone(update.graph)) {
    fail_input("the rule of the group '{}' must treat each weight alone; use only scalar ops",
               group.name);
  }
  return result;
}

class UpdateBuilder {
 public:
  UpdateBuilder(Graph& graph, const Target& target, Value settings, std::optional<OwnedRange> owned)
      : graph_(graph),
        target_(target),
        settings_(settings),
        sharded_(owned.has_value()),
        owned_(owned.value_or(OwnedRange{0, INT64_MAX})) {}

  // Neighbours in one group share a launch. The padding between them is zero and stays so.
  void by_rule(std::span<const Parameter> run, int64_t padded_end, const ParameterGroup& group) {
    const int64_t start = std::max(run.front().offset, owned_.first);
    const int64_t end = std::min(padded_end, owned_.end);
    const int64_t size = std::max<int64_t>(end - start, 0);
    // Runs of any size then have the same kernel.
    const int64_t cols = std::gcd(size, Parameters::kAlignment), rows = size / cols;

    Update update(cols);
    const Expr result = update.set(update.weights, trace_rule(group, update));
    const op::ParameterSlice own = slice(start, rows, cols);
    Frame frame{.tokens = rows,
                .bound = {own.master, own.gradient, settings_.view(0, 1, settings_.size())}};
    for (size_t count = 0; count < update.states.size(); ++count) {
      frame.bound.push_back(allocate(rows, cols));
    }
    for (const Parameter& parameter : run) {
      const int64_t from = std::max(parameter.offset, start);
      const int64_t held = std::min(parameter.offset + parameter.size(), end) - from;
      for (size_t index = 0; index < update.states.size(); ++index) {
        const Value all = frame.bound[Update::kFirstState + index];
        list(update.states[index] + ".", parameter, parameter.shape,
             held > 0 ? all.view(from - start, 1, held) : Value{}, from - parameter.offset);
      }
    }
    if (size > 0) append_rule(group, update, result, frame, own.weights);
  }

  // The body has a row for each slot, and reaches the weights and their state through its row.
  void by_rows_read(const Parameter& table, const ParameterGroup& group,
                    const SparseGradient* gradient) {
    Update update(table.cols());
    const Expr result = update.set(update.weights, trace_rule(group, update));
    const op::ParameterSlice own = slice(table.offset, table.rows(), table.cols());
    Frame frame{.bound = {own.master, {}, settings_.view(0, 1, settings_.size())}};
    for (const std::string& name : update.states) {
      frame.bound.push_back(allocate(table.rows(), table.cols()));
      state.tensors.push_back({name + "." + table.name, table.shape, frame.bound.back()});
    }
    if (gradient == nullptr) return;

    frame.tokens = gradient->values.rows;
    frame.bound[Update::kGradient] = gradient->values;
    append_rule(group, update, result, frame, own.weights);
    Body& body = std::get<op::Rows>(graph_.nodes.back().op).body;
    body.picks = gradient->rows;
    for (Sink& sink : body.sinks) sink.index = body.picks;
    for (Source& source : body.sources) {
      if (source.value.is_in(Region::master) || source.value.is_in(Region::optimizer)) {
        source.index = body.picks;
      }
    }
  }

  // Matrices of one shape share their launches.
  void muon(std::span<const Parameter> matrices, const ParameterGroup& group) {
    op::Muon op{.rule = group.muon.value()};
    for (const Parameter& parameter : matrices) {
      const int64_t rows = parameter.rows();
      const int64_t cols = parameter.cols();
      op::Muon::Matrix matrix;
      if (parameter.offset >= owned_.first && parameter.offset < owned_.end) {
        matrix = {slice(parameter.offset, rows, cols), allocate(rows, cols),
                  allocate(1, std::max(rows, cols))};
        op.matrices.push_back(matrix);
      }
      list("muon_momentum.", parameter, parameter.shape, matrix.momentum);
      list("muon_variance.", parameter, {std::max(rows, cols)}, matrix.variance);
    }
    if (op.matrices.empty()) return;
    op.settings = settings_of(group);
    graph_.append(op, {Phase::update});
  }

  OptimizerState state;

 private:
  // `rounded` is where the weights' bf16 copy goes, if they have one.
  void append_rule(const ParameterGroup& group, Update& update, Expr result, Frame frame,
                   Value rounded) {
    if (rounded) {
      update.graph.roots.push_back(
          update.graph.add({ir::Op::output, {result.id}, result.shape(), std::ssize(frame.bound)}));
      frame.bound.push_back(rounded);
    }
    // A second kernel would read what the first had already overwritten.
    const size_t before = graph_.nodes.size();
    compile_into(graph_, update.graph, frame, target_);
    if (graph_.nodes.size() != before + 1) {
      fail_input("the rule of the group '{}' does not fit one kernel; give it fewer states",
                 group.name);
    }
  }

  // Muon's kernels are hand-written, so a group's own schedule reaches them in a copy of these.
  Value settings_of(const ParameterGroup& group) {
    if (!group.schedule && !group.ceiling) return settings_;
    Value& own = own_settings_[group.name];
    if (own) return own;
    own = graph_.temporary(1, settings_.size(), DType::f32);
    Update update(1);
    const ir::Label label(update.graph, "schedule");
    const Expr all = update.schedule.in(0);
    const Expr is_schedule = equal(column(update.graph, all.cols()), update.schedule.node().a);
    const Expr changed = where(is_schedule, group.schedule_in(update), all);
    update.graph.roots = {update.graph.add({ir::Op::output, {changed.id}, all.shape(), 0})};
    compile_into(graph_, update.graph,
                 {.tokens = 1, .bound = {own, {}, settings_.view(0, 1, settings_.size())}},
                 target_);
    return own;
  }

  void list(const std::string& prefix, const Parameter& parameter,
            const std::vector<int64_t>& shape, Value held, int64_t held_from = 0) {
    const Value whole = sharded_ ? parameter.in(Region::gradients) : held;
    state.tensors.push_back({prefix + parameter.name, shape,
                             whole.view(0, shape.front(), shape.size() > 1 ? shape.back() : 1),
                             held, held_from});
  }

  Value allocate(int64_t rows, int64_t cols) {
    const Value value = in_region(Region::optimizer, DType::f32, state.size, rows, cols);
    state.size += round_up(value.size(), Parameters::kAlignment);
    return value;
  }

  op::ParameterSlice slice(int64_t offset, int64_t rows, int64_t cols) const {
    const DType compute_type = graph_.compute_type();
    return {in_region(Region::master, DType::f32, offset, rows, cols),
            in_region(Region::gradients, DType::f32, offset, rows, cols),
            compute_type == DType::f32
                ? Value{}
                : in_region(Region::weights, compute_type, offset, rows, cols)};
  }

  Graph& graph_;
  const Target& target_;
  Value settings_;
  bool sharded_;
  OwnedRange owned_;
  std::map<std::string, Value> own_settings_;  // by group
};

}  // namespace

OptimizerState append_update(Graph& graph, const Target& target, const Parameters& parameters,
                             const OptimConfig& config, const ModelConfig& model, Value settings,
                             std::optional<OwnedRange> owned,
                             std::span<const SparseGradient> sparse) {
  UpdateBuilder builder(graph, target, settings, owned);
  std::map<std::pair<std::vector<int64_t>, std::string>, std::vector<Parameter>> by_shape;
  const std::span<const Parameter> list = parameters.dense();
  for (auto first = list.begin(); first != list.end();) {
    const ParameterGroup group = group_of(*first, config, model);
    const auto last = std::find_if(first, list.end(), [&](const Parameter& next) {
      return group_of(next, config, model).name != group.name;
    });
    if (group.muon) {
      for (auto one = first; one != last; ++one) by_shape[{one->shape, group.name}].push_back(*one);
    } else {
      builder.by_rule({first, last}, parameters.padded_end(*(last - 1)), group);
    }
    first = last;
  }

  for (const auto& [kind, alike] : by_shape) {
    for (size_t first = 0; first < alike.size(); first += op::Muon::kMostMatrices) {
      builder.muon(
          std::span(alike).subspan(first, std::min(op::Muon::kMostMatrices, alike.size() - first)),
          group_of(alike.front(), config, model));
    }
  }

  for (const Parameter& table : parameters.tables()) {
    const auto gradient = std::ranges::find_if(
        sparse, [&](const SparseGradient& one) { return one.table.offset == table.offset; });
    builder.by_rows_read(table, group_of(table, config, model),
                         gradient == sparse.end() ? nullptr : &*gradient);
  }
  return std::move(builder.state);
}

void append_average(Graph& graph, const Target& target, const Parameters& parameters,
                    Value settings, std::optional<OwnedRange> owned, OptimizerState& state) {
  const Rule rule = [](Update& u) {
    const ir::Label label(u.graph, "average");
    const Expr old = u.state("average");
    const Expr mean = u.set(old, (1 - u.schedule) * old + u.schedule * u.weights);
    return where(u.progress < 1, u.weights, mean);
  };
  UpdateBuilder builder(graph, target, settings, owned);
  builder.state = std::move(state);
  builder.by_rule(parameters.dense(), parameters.dense_size(), {"average", rule});
  state = std::move(builder.state);
}

std::vector<int64_t> zero_cuts(const Parameters& parameters, const OptimConfig& config,
                               const ModelConfig& model, int32_t ranks) {
  const auto is_muon = [&](const Parameter& one) {
    return group_of(one, config, model).muon.has_value();
  };
  const auto states_of = [&](const Parameter& one) {
    Update update(1);
    trace_rule(group_of(one, config, model), update);
    return std::max<int64_t>(std::ssize(update.states), 1);
  };
  const auto state_size = [&](const Parameter& one) {
    return is_muon(one) ? one.size() : states_of(one) * (parameters.padded_end(one) - one.offset);
  };
  const std::span<const Parameter> list = parameters.dense();
  int64_t total = 0;
  for (const Parameter& parameter : list) total += state_size(parameter);

  std::vector<int64_t> cuts{0};
  auto at = list.begin();
  int64_t before = 0;  // the state of the parameters before `at`
  for (int32_t rank = 1; rank < ranks; ++rank) {
    const int64_t wanted = total / ranks * rank;
    while (before + state_size(*at) <= wanted) before += state_size(*at++);
    int64_t cut = at->offset;
    if (!is_muon(*at)) {
      cut = round_up(cut + (wanted - before) / states_of(*at), Parameters::kAlignment);
    } else if (2 * (wanted - before) > at->size()) {
      cut = parameters.padded_end(*at);
    }
    cuts.push_back(std::max(cut, cuts.back()));
  }
  cuts.push_back(parameters.dense_size());
  return cuts;
}

}  // namespace stoker
