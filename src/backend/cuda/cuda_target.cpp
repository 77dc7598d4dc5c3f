#include "backend/cuda/cuda_target.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/matmul.h"
#include "backend/cuda/op_kernels.h"
#include "codegen/ending.h"
#include "codegen/epilogue.h"
#include "codegen/row_kernel.h"
#include "core/error.h"
#include "kernels/build_info.h"
#include "kernels/vendor/cublas.h"

namespace stoker::cuda {
namespace {

kernels::AttentionShape shape_of(const op::Attention& op) {
  const HeadLayout& heads = op.heads;
  return {op.q.rows / heads.length, heads.length,    heads.heads,
          heads.kv_heads,           heads.head_size, op.window};
}

kernels::HeadTensor heads_of(Value value, const Bindings& at, const HeadLayout& heads) {
  if (value.offset % 8 != 0 || value.pitch() % 8 != 0) {
    fail_input(
        "attention on a GPU needs q, k and v to start at multiples of 8 columns; slice them so");
  }
  return {at(value).data, heads.length * value.pitch(), value.pitch(), heads.head_size};
}

kernels::AttentionForward arguments_of(const op::Attention& op, const Bindings& at) {
  return {.shape = shape_of(op),
          .scale = 1 / std::sqrt(static_cast<float>(op.heads.head_size)),
          .q = heads_of(op.q, at, op.heads),
          .k = heads_of(op.k, at, op.heads),
          .v = heads_of(op.v, at, op.heads),
          .out = heads_of(op.out, at, op.heads),
          .log_sum_exp = at(op.log_sum_exp).as<float>(),
          .document_start = at(op.first_keys).as<int32_t>()};
}

const Body* first_ending(const op::AttentionBackward& op) {
  const auto found = std::ranges::find_if(op.endings, &Body::operator bool);
  return found == op.endings.end() ? nullptr : &*found;
}

// If the product is stored anyway, a body spares only one read of it. Over a long sum, cuBLASLt's
// lead on our kernel outweighs that, and over a large vocabulary it outweighs the store too.
bool gains_from_body(const op::Matmul& op) {
  constexpr int64_t kLongestSumBytes = 1536, kLongestFusedSum = 16384;
  if (op.k() > kLongestFusedSum && !op.second_b) return false;
  const auto stores_product = [&](const Sink& sink) {
    return sink.kind == Sink::Kind::store && op.body.steps[sink.step].op == ir::Op::matmul;
  };
  return op.k() * size_of(op.a.dtype) <= kLongestSumBytes || op.second_b ||
         std::ranges::none_of(op.body.sinks, stores_product);
}

}  // namespace

bool CudaTarget::can_fuse(const KernelOp& op) const {
  if (const auto* rows = std::get_if<op::Rows>(&op))
    return codegen::plan_rows(rows->body).has_value();
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return attention_->takes_ending(shape_of(backward->forward)) && codegen::endings_fit(*backward);
  }
  const auto& matmul = std::get<op::Matmul>(op);
  const MatmulKernels able = kernels_for(matmul, card_, deterministic_);
  return able.cublas || (able.hopper && gains_from_body(matmul));
}

Target::Abilities CudaTarget::abilities() const {
  const bool is_hopper = kernels::kHasHopperKernels && card_.architecture == 90;
  return {.transposes_fp8_operand = is_hopper,
          .takes_out_dots = attention_->takes_out_dots,
          .hides_epilogues = is_hopper};
}

std::optional<codegen::Code> CudaTarget::generate(const KernelOp& op) const {
  if (const auto* rows = std::get_if<op::Rows>(&op)) {
    return codegen::generate_rows(rows->body, codegen::plan_rows(rows->body).value());
  }
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    if (first_ending(*backward) != nullptr) return codegen::generate_endings(*backward);
  }
  const auto* matmul = std::get_if<op::Matmul>(&op);
  if (matmul == nullptr || !abilities().hides_epilogues) return {};
  const auto plan = codegen::plan_epilogue(*matmul, deterministic_);
  return plan ? std::optional(codegen::generate_epilogue(*matmul, *plan)) : std::nullopt;
}

std::string CudaTarget::source_of(const KernelOp& op) const {
  return generate(op).value_or(codegen::Code{}).source;
}

int64_t CudaTarget::workspace_bytes(const KernelOp& op) const {
  static_assert(kernels::Cublas::kWorkspaceBytes >= kernels::kGemmWorkspaceBytes);
  if (std::holds_alternative<op::Matmul>(op)) return kernels::Cublas::kWorkspaceBytes;
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return attention_->workspace_bytes(shape_of(backward->forward), deterministic_);
  }
  return op_workspace_bytes(op);
}

std::string CudaTarget::kernel_name(const KernelOp& op) const {
  if (const auto* matmul = std::get_if<op::Matmul>(&op)) {
    const MatmulKernels able = kernels_for(*matmul, card_, deterministic_);
    if (!able.cublas) return "hopper";
    return able.hopper && !deterministic_ ? "hopper or cublaslt" : "cublaslt";
  }
  const bool is_attention = std::holds_alternative<op::Attention>(op) ||
                            std::holds_alternative<op::AttentionBackward>(op);
  return is_attention ? attention_->name : "portable";
}

// Enough rows for the head's input gradient, which is narrow, to fill the card several times.
int64_t CudaTarget::loss_chunk_rows(int64_t vocab) const { return vocab <= 16384 ? 32768 : 16384; }

void CudaTarget::launch(const op::Attention& op, const LaunchContext& context) const {
  attention_->forward(arguments_of(op, context.at), context.stream);
}

void CudaTarget::launch(const op::AttentionBackward& op, const LaunchContext& context) const {
  const auto heads = [&](Value value) { return heads_of(value, context.at, op.forward.heads); };
  kernels::BodyArguments arguments{};
  if (const Body* ending = first_ending(op))
    arguments = bind(context.code->binding, *ending, context.at, {});
  attention_->backward({.forward = arguments_of(op.forward, context.at),
                        .d_out = heads(op.d_out),
                        .d_q = heads(op.gradients[0]),
                        .d_k = heads(op.gradients[1]),
                        .d_v = heads(op.gradients[2]),
                        .workspace = context.workspace.data,
                        .deterministic = deterministic_,
                        .out_dots = context.at(op.out_dots).as<float>(),
                        .ending = context.kernel,
                        .ending_arguments = &arguments},
                       context.stream);
}

}  // namespace stoker::cuda
