#include "compile/cost.h"

#include <algorithm>

#include "model/flops.h"

namespace stoker {
namespace {

template <typename Other>
double flops_of(const Other& /*op*/) {
  return 0;
}

double flops_of(const op::Matmul& op) {
  return 2 * static_cast<double>(op.products() * op.m() * op.n()) * static_cast<double>(op.k());
}

double flops_of(const op::Attention& op) {
  return static_cast<double>(op.out.rows) *
         attention_flops(op.q.cols + op.out.cols, op.heads.length, op.window);
}

// Two products for each of the forward pass's, and the scores are computed again.
double flops_of(const op::AttentionBackward& op) {
  const op::Attention& forward = op.forward;
  return static_cast<double>(forward.out.rows) *
         attention_flops(3 * forward.q.cols + 2 * forward.out.cols, forward.heads.length,
                         forward.window);
}

double flops_of(const op::Muon& op) {
  const Value shape = op.matrices.front().slice.master;
  const auto narrow = static_cast<double>(std::min(shape.rows, shape.cols));
  const auto wide = static_cast<double>(std::max(shape.rows, shape.cols));
  return static_cast<double>(op.matrices.size()) * op.rule.iterations * 2 * narrow * narrow *
         (2 * wide + narrow);
}

// Bytes of an op's operands that it leaves untouched.
int64_t untouched_bytes(KernelOp& op) {
  int64_t bytes = 0;
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    if (backward->out_dots) bytes += backward->forward.out.bytes();
  }
  if (const auto* loss = std::get_if<op::OddsLoss>(&op)) {
    bytes += 2 * loss->odds.bytes() - loss->odds.rows * size_of(loss->odds.dtype);
  }
  for (const Body* body : bodies_of(op)) {
    const auto unvisited = [&](Value table) {
      return table.row_range(0, std::max<int64_t>(table.rows - body->rows, 0)).bytes();
    };
    for (const Source& source : body->sources) {
      if (!source.index) continue;
      // An operand counts once, however often it is looked up.
      const bool is_first =
          &*std::ranges::find(body->sources, source.value, &Source::value) == &source;
      bytes += unvisited(source.value) - (is_first ? 0 : source.value.bytes());
    }
    for (const Sink& sink : body->sinks) {
      if (sink.kind != Sink::Kind::scatter && !sink.index) continue;
      const int64_t unread = sink.overwrites || sink.index ? sink.to.bytes() : unvisited(sink.to);
      bytes += unvisited(sink.to) + unread;
    }
  }
  return bytes;
}

bool multiplies_fp8(const KernelOp& op) {
  const auto* matmul = std::get_if<op::Matmul>(&op);
  return matmul != nullptr && is_fp8(matmul->a.dtype);
}

}  // namespace

Cost cost_of(const KernelOp& op) {
  KernelOp copy = op;
  const Operands operands = operands_of(copy);
  int64_t bytes = -untouched_bytes(copy);
  for (auto read = operands.reads.begin(); read != operands.reads.end(); ++read) {
    const auto is_same = [&](const Value* other) { return *other == **read; };
    if (std::none_of(operands.reads.begin(), read, is_same)) bytes += (*read)->bytes();
  }
  for (const Value* value : operands.writes) bytes += value->bytes();
  for (const Value* value : operands.updates) bytes += 2 * value->bytes();
  return {std::visit([](const auto& typed) { return flops_of(typed); }, op),
          static_cast<double>(bytes), multiplies_fp8(op)};
}

std::string describe(const Node& node) {
  KernelOp op = node.op;
  std::vector<std::string> parts;
  const bool is_heavy = !std::holds_alternative<op::Rows>(op);
  if (is_heavy) parts.emplace_back(multiplies_fp8(op) ? "matmul(fp8)" : name_of(op));
  for (const Body* body : bodies_of(op)) {
    for (const std::string& label : body->labels) {
      if (std::ranges::count(parts, label) == 0) parts.push_back(label);
    }
  }
  const auto is_cast = [](const Value* value) { return is_fp8(value->dtype); };
  if (!std::holds_alternative<op::QuantizeGroup>(op) &&
      std::ranges::any_of(operands_of(op).writes, is_cast)) {
    parts.emplace_back("quantize");
  }
  if (parts.empty()) parts.emplace_back(name_of(op));

  std::string text = node.label.empty() ? "" : node.label + ": ";
  for (const std::string& part : parts) text += (&part == &parts.front() ? "" : "+") + part;
  return node.phase == Phase::recompute ? text + " (again)" : text;
}

}  // namespace stoker
