#include "compile/partition/body_builder.h"

#include <algorithm>

namespace stoker::partitioning {

using ir::Id;
using ir::Op;

BodyBuilder::BodyBuilder(const ir::Graph& graph, const std::vector<bool>& stored,
                         Placement& placement, ir::Shape shape, std::vector<Id> products)
    : body{.rows = placement.rows(shape), .cols = shape.cols},
      graph_(graph),
      stored_(stored),
      placement_(&placement),
      shape_(shape),
      products_(std::move(products)) {}

ColumnMap BodyBuilder::natural_map(Id id) const {
  return {shape_.cols, shape_.cols / graph_[id].shape.cols};
}

std::optional<BodyBuilder::Obstacle> BodyBuilder::compute(Id id) {
  const ir::Node& node = graph_[id];
  const Id value = ir::is_sink(node.op) ? node.in[0] : id;
  const ir::Shape shape = graph_[value].shape;
  const bool needs_whole_rows =
      node.op == Op::quantize || node.op == Op::total || node.op == Op::scatter;
  if (shape.rows != shape_.rows || shape_.cols % shape.cols != 0 ||
      (needs_whole_rows && shape.cols != shape_.cols)) {
    return Obstacle{};
  }
  if (node.op == Op::scatter && !stored_[node.in[1]]) return Obstacle{node.in[1]};
  const Imported result = import(value, natural_map(value));
  return result.step < 0 ? std::optional(result.obstacle) : std::nullopt;
}

void BodyBuilder::finish(Id id) {
  using Kind = Sink::Kind;
  const ir::Node& node = graph_[id];
  const Id value = ir::is_sink(node.op) ? node.in[0] : id;
  Sink sink{.step = import(value, natural_map(value)).step};
  if (node.op == Op::quantize) {
    sink.kind = Kind::cast;
    sink.fp8 = placement_->fp8(id);
  } else {
    sink.kind = node.op == Op::total        ? Kind::total
                : node.op == Op::scatter    ? Kind::scatter
                : node.op == Op::accumulate ? Kind::add
                : node.op == Op::transposed ? Kind::store_transposed
                                            : Kind::store;
    sink.to = placement_->of(id);
  }
  body.sinks.push_back(sink);
  if (node.op == Op::total || node.op == Op::scatter) mention(node);
}

void BodyBuilder::mention(const ir::Node& node) {
  const std::string& label = node.origin.label;
  if (!label.empty() && std::ranges::count(body.labels, label) == 0) body.labels.push_back(label);
}

BodyBuilder::Imported BodyBuilder::import(Id id, ColumnMap map) {
  if (map.width() == 1) map = {shape_.cols, shape_.cols};
  if (map.roll_group != 0) {
    if (map.roll_group % map.period == 0)
      map = {map.period, map.group, map.period, map.roll_by % map.period};
    if (map.roll_by == 0 || map.group % map.roll_group == 0) {
      map = {map.period, map.group};
    } else if (map.group > 1 || map.period % map.roll_group != 0) {
      return {};
    }
  }
  const std::pair key{id, map};
  if (const auto known = imported_.find(key); known != imported_.end()) return known->second;
  const Imported result = translate(id, map);
  return imported_[key] = result;
}

BodyBuilder::Imported BodyBuilder::translate(Id id, const ColumnMap& map) {
  const ir::Node& node = graph_[id];
  const auto blocked_by = [](Id blocker) { return Imported{.obstacle = {blocker}}; };
  Step step{node.op,     {},     map,        node.shape.rows == shape_.rows && shape_.rows != 1,
            node.is_int, node.a, node.number};

  if (const auto product = std::ranges::find(products_, id); product != products_.end()) {
    if (map.width() != shape_.cols) return blocked_by(id);
    step.op = Op::matmul;
    step.integer = product - products_.begin();
    return append(id, step);
  }
  if (node.op == Op::constant || node.op == Op::setting) return append(id, step);
  if (stored_[id]) {
    const Value scale = placement_->is_fp8(id) ? placement_->fp8(id).scale : Value{};
    return load(id, map, {placement_->of(id), scale});
  }
  if (node.op == Op::gather || node.op == Op::shift || node.op == Op::pad) {
    for (const Id operand : node.in) {
      if (!stored_[operand]) return blocked_by(operand);
    }
    if (node.op == Op::gather) {
      return load(id, map, {placement_->as_weight(node.in[0]), {}, placement_->of(node.in[1])});
    }
    const bool is_pad = node.op == Op::pad;
    return load(
        id, map,
        {placement_->of(node.in[0]), {}, {}, is_pad ? 0 : node.a, is_pad, is_pad ? node.a : 0});
  }
  if (node.op == Op::roll) return translate_roll(node, id, map);

  const bool reduces = ir::is_reduction(node.op);
  if (reduces) {
    const int64_t other_group = body.reduced_group();
    if (graph_[node.in[0]].shape != shape_ || map != natural_map(id) ||
        (other_group != 0 && other_group != map.group)) {
      return blocked_by(id);
    }
  } else if (!ir::is_scalar(node.op) && !ir::is_leaf(node.op) && node.op != Op::tile) {
    return blocked_by(id);
  }

  for (const Id operand : node.in) {
    const int64_t cols = graph_[operand].shape.cols;
    ColumnMap inner = map;
    if (node.op == Op::tile) {
      inner.period = cols * map.group;
    } else {
      inner.group = map.period / cols;
    }
    const Imported result = import(operand, inner);
    if (result.step < 0) return result;
    step.in.push_back(result.step);
  }
  // The operand may have brought a reduction of its own.
  if (reduces && body.reduced_group() != 0 && body.reduced_group() != map.group) {
    return blocked_by(last_reduction_);
  }
  if (reduces) last_reduction_ = id;
  const bool rounds_nothing = node.op == Op::round && placement_->compute_type() == DType::f32;
  if (node.op == Op::tile || node.op == Op::detach || rounds_nothing) step.op = Op::copy;
  return append(id, step);
}

// A roll costs nothing itself: its operand is computed at the other column.
BodyBuilder::Imported BodyBuilder::translate_roll(const ir::Node& node, Id id, ColumnMap map) {
  if (map.group != 1 || map.roll_group != 0) return {.obstacle = {id}};
  const Imported operand = import(node.in[0], {map.period, 1, node.a, node.b});
  if (operand.step >= 0)
    return append(id,
                  {Op::copy, {operand.step}, map, body.steps[operand.step].by_row, node.is_int});
  return operand.obstacle.blocker >= 0 ? operand : Imported{.obstacle = {node.in[0]}};
}

BodyBuilder::Imported BodyBuilder::load(Id id, const ColumnMap& map, const Source& source) {
  const auto number = std::ranges::find(body.sources, source) - body.sources.begin();
  if (number == std::ssize(body.sources)) body.sources.push_back(source);
  const ir::Node& node = graph_[id];
  const bool by_row = node.shape.rows == shape_.rows && shape_.rows != 1;
  if (node.shape.rows == shape_.rows && std::ranges::count(loaded_, id) == 0) loaded_.push_back(id);
  body.steps.push_back({Op::input, {}, map, by_row, node.is_int, number});
  if (!stored_[id]) mention(node);
  return {static_cast<int32_t>(body.steps.size() - 1)};
}

BodyBuilder::Imported BodyBuilder::append(Id id, Step step) {
  const ir::Node& node = graph_[id];
  const bool is_own_shape =
      node.shape.rows == shape_.rows && step.map.period == shape_.cols && step.map.roll_group == 0;
  if (is_own_shape) computed_.push_back(id);
  if (is_own_shape && !step.in.empty() && step.map.group == 1) mention(node);
  body.steps.push_back(std::move(step));
  return {static_cast<int32_t>(body.steps.size() - 1)};
}

}  // namespace stoker::partitioning
