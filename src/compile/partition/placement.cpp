#include "compile/partition/placement.h"

#include <algorithm>

namespace stoker::partitioning {
namespace {

using ir::Id;
using ir::Op;

// Narrower values cost little to keep in f32.
constexpr int64_t kNarrowestRounded = 32;

bool is_weight_gradient(const ir::Node& node) {
  return node.op == Op::matmul && node.a == static_cast<int64_t>(MatmulLayout::tn);
}

bool adds_up(const ir::Node& node) {
  return node.op == Op::total || node.op == Op::scatter || is_weight_gradient(node);
}

bool is_loss(Op op) { return op == Op::cross_entropy || op == Op::odds_loss; }

}  // namespace

Placement::Placement(const ir::Graph& graph, const std::vector<std::vector<Id>>& users,
                     const Frame& frame, const Target& target, Graph& schedule)
    : graph_(graph),
      users_(users),
      frame_(&frame),
      schedule_(&schedule),
      transposes_fp8_operand_(target.abilities().transposes_fp8_operand),
      meets_tensor_cores_(graph.size()),
      is_statistic_(graph.size()),
      within_(graph.size()),
      values_(graph.size()) {
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    const auto inherits = [&](Id in) { return is_statistic_[in] && graph[in].shape == node.shape; };
    is_statistic_[id] = ir::is_reduction(node.op) || ir::is_scan(node.op) ||
                        (ir::is_scalar(node.op) && std::ranges::any_of(node.in, inherits));
    if (node.op != Op::concat || users[id].empty()) continue;
    int64_t first = 0;
    for (const Id part : node.in) {
      within_[part] = {id, first};
      first += graph[part].shape.cols;
    }
  }
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const ir::Node& node = graph[id];
    const bool multiplies = node.op == Op::matmul || node.op == Op::attention;
    const bool is_gradient =
        node.op == Op::result && graph[node.in[0]].op == Op::attention_backward;
    const bool is_view = node.op == Op::slice || node.op == Op::barrier;
    if (multiplies || is_gradient) meets_tensor_cores_[id] = true;
    if (is_gradient && within_[id].concat >= 0) meets_tensor_cores_[within_[id].concat] = true;
    if (multiplies || node.op == Op::attention_backward || (is_view && meets_tensor_cores_[id])) {
      for (const Id in : node.in) meets_tensor_cores_[in] = true;
    }
    if (is_loss(node.op)) meets_tensor_cores_[node.in[0]] = true;
  }
  // A part has its concat's format.
  for (Id id = 0; id < graph.size(); ++id) {
    if (within_[id].concat >= 0 && meets_tensor_cores_[id]) {
      meets_tensor_cores_[within_[id].concat] = true;
    }
  }
}

bool Placement::is_fp8(Id id) const {
  const ir::Node& node = graph_[id];
  return node.op == Op::quantize || (node.op == Op::concat && is_fp8(node.in.front()));
}

DType Placement::dtype_of(Id id) const {
  const ir::Node& node = graph_[id];
  if (node.op == Op::quantize) return frame_->fp8_sites.at(node.a).dtype;
  if (is_fp8(id)) return dtype_of(node.in.front());
  if (within_[id].concat >= 0) return dtype_of(within_[id].concat);
  if (node.is_int) {
    const auto is_target = [&](Id user) { return is_loss(graph_[user].op); };
    const bool is_narrow = node.op == Op::index || std::ranges::any_of(users_[id], is_target);
    return is_narrow ? DType::i32 : DType::i64;
  }
  if (node.op == Op::transposed || adds_up(node)) return DType::f32;
  const bool is_activation =
      node.shape.rows == ir::kTokens && node.shape.cols >= kNarrowestRounded && !is_statistic_[id];
  return meets_tensor_cores_[id] || is_activation ? schedule_->compute_type() : DType::f32;
}

Value Placement::temporary(const ir::Shape& shape, DType dtype, bool transposed) {
  const TokenAxis axis = shape.rows != ir::kTokens ? TokenAxis::none
                         : transposed              ? TokenAxis::cols
                                                   : TokenAxis::rows;
  return transposed ? schedule_->temporary(shape.cols, rows(shape), dtype, axis)
                    : schedule_->temporary(rows(shape), shape.cols, dtype, axis);
}

bool Placement::is_done_by_operand(Id sink) const {
  const ir::Node& node = graph_[sink];
  if (node.op == Op::output) {
    const ir::Node& operand = graph_[node.in[0]];
    return is_loss(operand.op) || (operand.op == Op::matmul && users_[node.in[0]].size() == 1 &&
                                   frame_->bound.at(node.a).dtype == schedule_->compute_type());
  }
  return node.op == Op::accumulate && adds_up(graph_[node.in[0]]) && users_[node.in[0]].size() == 1;
}

Value Placement::of(Id id) {
  if (!values_[id]) values_[id] = place(id);
  return values_[id];
}

Value Placement::place(Id id) {
  const ir::Node& node = graph_[id];
  const auto in = [&](Region region) {
    return in_region(region, DType::f32, node.a, node.shape.rows, node.shape.cols);
  };
  if (is_fp8(id)) return fp8(id).plain;
  switch (node.op) {
    case Op::parameter:
      return in(Region::master);
    case Op::accumulate:
      return in(Region::gradients);
    case Op::table:
      return in(Region::constants);
    case Op::input:
    case Op::output:
      return frame_->bound.at(node.a);
    case Op::slice:
      return of(node.in[0]).col_range(node.a, node.shape.cols);
    case Op::barrier:
      return of(node.in[0]);
    case Op::transposed:
      return temporary(node.shape, DType::f32, true);
    default:
      break;
  }
  if (node.op == Op::result && node.a == 1) {
    const ir::Node& heavy = graph_[node.in[0]];
    if (is_loss(heavy.op)) return of(heavy.in[0]);
    if (heavy.op == Op::attention) {
      return schedule_->temporary(frame_->tokens / frame_->length * node.shape.cols, frame_->length,
                                  DType::f32);
    }
  }
  if (within_[id].concat >= 0) {
    return of(within_[id].concat).col_range(within_[id].first, node.shape.cols);
  }
  for (const Id user : users_[id]) {
    if (is_done_by_operand(user)) return of(user);
  }
  return temporary(node.shape, dtype_of(id));
}

Value Placement::as_weight(Id id) {
  Value value = of(id);
  if (value.is_in(Region::master) && schedule_->compute_type() != DType::f32) {
    value.buffer = static_cast<int32_t>(Region::weights);
    value.dtype = schedule_->compute_type();
  }
  return value;
}

// FP8 tensor cores want the summed dimension contiguous, which for a weight's gradient means
// transposed copies of both operands. A kernel that transposes one itself spares the wider copy.
MatmulLayout Placement::fp8_layout(const ir::Node& matmul) const {
  if (!is_weight_gradient(matmul) || !transposes_fp8_operand_) return MatmulLayout::nt;
  return matmul.shape.rows > matmul.shape.cols ? MatmulLayout::tt : MatmulLayout::nn;
}

bool Placement::is_read_as(Id cast, bool transposed) const {
  return std::ranges::any_of(users_[cast], [&](Id id) {
    const ir::Node& user = graph_[id];
    if (user.op != Op::matmul) return !transposed;
    const auto wanted = static_cast<MatmulLayout>(user.a), used = fp8_layout(user);
    return (user.in[0] == cast && (transposes_a(wanted) != transposes_a(used)) == transposed) ||
           (user.in[1] == cast && (transposes_b(wanted) != transposes_b(used)) == transposed);
  });
}

Fp8Values Placement::fp8(Id id) {
  if (const auto known = fp8_.find(id); known != fp8_.end()) return known->second;
  const ir::Node& node = graph_[id];
  Fp8Values copies;
  if (const auto [concat, first] = within_[id]; concat >= 0) {
    copies = fp8(concat);
    if (copies.plain) copies.plain = copies.plain.col_range(first, node.shape.cols);
    if (copies.transposed) copies.transposed = copies.transposed.row_range(first, node.shape.cols);
  } else {
    if (is_read_as(id, false)) copies.plain = temporary(node.shape, dtype_of(id));
    if (is_read_as(id, true)) copies.transposed = temporary(node.shape, dtype_of(id), true);
    copies.scale = fp8_scale_of(node.op == Op::concat ? graph_[node.in.front()].a : node.a);
  }
  return fp8_[id] = copies;
}

}  // namespace stoker::partitioning
