#include "graph/cost.h"

#include <algorithm>
#include <array>

namespace stoker {
namespace {

template <typename Other>
double flops_of(const Other& /*op*/) {
  return 0;
}

double flops_of(const op::Matmul& op) {
  return 2 * static_cast<double>(op.m() * op.n()) * static_cast<double>(op.k());
}

double flops_of(const op::MatmulNorm& op) { return flops_of(op.matmul); }
double flops_of(const op::MatmulNormBackward& op) { return flops_of(op.matmul); }

double flops_of(const op::Attention& op) {
  return 4 * static_cast<double>(op.out.size()) * mean_keys_seen(op.heads.length, op.window);
}

// Five products for the forward pass's two, since the scores are computed again.
double flops_of(const op::AttentionBackward& op) { return 2.5 * flops_of(op.forward); }

double flops_of(const op::Muon& op) {
  const Value shape = op.matrices.front().slice.master;
  const auto narrow = static_cast<double>(std::min(shape.rows, shape.cols));
  const auto wide = static_cast<double>(std::max(shape.rows, shape.cols));
  return static_cast<double>(op.matrices.size()) * op.rule.iterations * 2 * narrow * narrow *
         (2 * wide + narrow);
}

// Bytes of an op's operands that it leaves untouched.
template <typename Other>
int64_t untouched_bytes(const Other& /*op*/) {
  return 0;
}

int64_t value_head_bytes(Value qkv, const HeadLayout& heads) {
  return qkv.rows * heads.kv_width() * size_of(qkv.dtype);
}

int64_t untouched_bytes(const op::Rotary& op) {
  return 2 * value_head_bytes(op.qkv, op.rotation.heads);
}

int64_t untouched_bytes(const op::RotaryBackward& op) {
  return (op.fp8 ? 0 : 2 * value_head_bytes(op.d_qkv, op.rotation.heads)) +
         value_head_bytes(op.qkv, op.rotation.heads);
}

int64_t untouched_bytes(const op::AttentionBackward& op) {
  return (op.fp8 ? op.d_qkv.bytes() - value_head_bytes(op.d_qkv, op.forward.heads) : 0) +
         (op.out_dots ? op.forward.out.bytes() : 0);
}

int64_t untouched_bytes(const op::OddsLoss& op) {
  return 2 * op.odds.bytes() - op.odds.rows * size_of(op.odds.dtype);
}

int64_t untouched_bytes(const op::ValueEmbed& op) {
  return 2 * (op.qkv.bytes() - value_head_bytes(op.qkv, op.heads));
}

int64_t untouched_bytes(const op::ValueEmbedBackward& op) {
  return op.d_qkv.bytes() - value_head_bytes(op.d_qkv, op.heads);
}

int64_t untouched_bytes(const op::ColumnSum& op) {
  return op.x.rows * (op.x.cols - op.total.size()) * size_of(op.x.dtype);
}

int64_t ungated_bytes(Value x, Value weight) {
  return x.rows * (x.cols - weight.cols) * size_of(x.dtype);
}

int64_t untouched_bytes(const op::Gate& op) { return ungated_bytes(op.x, op.weight); }
int64_t untouched_bytes(const op::GateBackward& op) {
  return ungated_bytes(op.x, op.weight) + 2 * ungated_bytes(op.d_x, op.weight);
}

template <typename Other>
std::string stages_of(const Other& /*op*/) {
  return Other::kName;
}

std::string stages_of(const op::HeadRotation& rotation) {
  if (!rotation.table) return "";
  return rotation.rstd ? "+rotary+qk_norm" : "+rotary";
}

std::string stages_of(const op::AttentionBackward& op) {
  return op::AttentionBackward::kName + stages_of(op.rotation);
}

std::string stages_of(const op::Matmul& op) {
  constexpr std::array kActivations{"", "+relu2", "+gelu", "+swiglu"};
  std::string stages = is_fp8(op.a.dtype) ? "matmul(fp8)" : "matmul";
  if (op.bias) stages += "+bias";
  stages += kActivations.at(static_cast<size_t>(op.activation));
  if (op.saved) stages += "_backward";
  stages += stages_of(op.rotation);
  if (op.value_embedding.table) stages += "+value_embed";
  if (op.residual) stages += "+residual";
  if (op.odds.sums) stages += "+softmax_odds";
  if (op.column_sums) stages += "+column_sum";
  if (op.head_dots.dots) stages += "+head_dots";
  return stages;
}

std::string stages_of(const op::MatmulNorm& op) {
  return stages_of(op.matmul) + (op.mix.a_scale ? "+mix+norm" : "+norm");
}

std::string stages_of(const op::MatmulNormBackward& op) {
  return stages_of(op.matmul) + (op.mix.a_scale ? "+mix+norm_backward" : "+norm_backward");
}

}  // namespace

double mean_keys_seen(int64_t length, int64_t window) {
  const int64_t most = std::min(window, length - 1) + 1;
  const int64_t pairs = most * (most + 1) / 2 + (length - most) * most;
  return static_cast<double>(pairs) / static_cast<double>(length);
}

Cost cost_of(const Op& op) {
  Op copy = op;
  const Operands operands = operands_of(copy);
  int64_t bytes = -std::visit([](const auto& typed) { return untouched_bytes(typed); }, op);
  for (const Value* value : operands.reads) bytes += value->bytes();
  for (const Value* value : operands.writes) bytes += value->bytes();
  for (const Value* value : operands.updates) bytes += 2 * value->bytes();
  const op::Matmul* matmul = matmul_in(op);
  return {std::visit([](const auto& typed) { return flops_of(typed); }, op),
          static_cast<double>(bytes), matmul != nullptr && is_fp8(matmul->a.dtype)};
}

std::string describe(const Node& node) {
  std::string text = node.label.empty() ? "" : node.label + ": ";
  text += std::visit([](const auto& op) { return stages_of(op); }, node.op);
  Op copy = node.op;
  const auto holds_fp8 = [](const Value* value) { return is_fp8(value->dtype); };
  if (!std::holds_alternative<op::Quantize>(copy) &&
      !std::holds_alternative<op::QuantizeGroup>(copy) &&
      std::ranges::any_of(operands_of(copy).writes, holds_fp8)) {
    text += "+quantize";
  }
  return node.phase == Phase::recompute ? text + " (again)" : text;
}

}  // namespace stoker
