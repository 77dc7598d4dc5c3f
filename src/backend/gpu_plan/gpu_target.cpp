#include "backend/gpu_plan/gpu_target.h"

#include <algorithm>

#include "backend/attention_choice.h"
#include "backend/gpu_plan/matmul_forms.h"
#include "codegen/ending.h"
#include "codegen/epilogue.h"
#include "codegen/row_kernel.h"
#include "kernels/needs/workspaces.h"

namespace stoker::cuda {
namespace {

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

kernels::AttentionShape attention_shape(const HeadLayout& heads, int64_t batch, int64_t window) {
  return {batch,           heads.length, heads.heads,   heads.kv_heads,
          heads.head_size, window,       heads.key_size};
}

bool takes_heads(const kernels::AttentionNeeds& kernel, const HeadLayout& heads) {
  return kernel.unsupported(attention_shape(heads, 1, heads.length)) == nullptr;
}

}  // namespace

bool GpuTarget::can_fuse(const KernelOp& op) const {
  if (const auto* rows = std::get_if<op::Rows>(&op))
    return codegen::plan_rows(rows->body).has_value();
  if (const auto* forward = std::get_if<op::Attention>(&op))
    return attention_->casts_out(shape_of(*forward));
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return attention_->takes_ending(shape_of(backward->forward)) && codegen::endings_fit(*backward);
  }
  const auto& matmul = std::get<op::Matmul>(op);
  const MatmulKernels able = kernels_for(matmul, card_, deterministic_);
  return able.cublas || (able.hopper && gains_from_body(matmul));
}

Target::Abilities GpuTarget::abilities() const {
  const bool is_hopper = has_hopper_kernels(card_);
  return {.transposes_fp8_operand = is_hopper,
          .takes_out_dots = attention_->takes_out_dots,
          .hides_epilogues = is_hopper};
}

bool GpuTarget::takes_narrow_keys(const HeadLayout& heads) const {
  return takes_heads(*attention_, heads);
}

std::optional<codegen::Code> GpuTarget::generate(const KernelOp& op) const {
  if (const auto* rows = std::get_if<op::Rows>(&op)) {
    codegen::Code code = codegen::generate_rows(rows->body, codegen::plan_rows(rows->body).value());
    // NVRTC compiles for the real card, which may be newer than the one that it stands in for.
    if (card_.architecture < 90) code.source.insert(0, "#define STOKER_PORTABLE\n");
    return code;
  }
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    if (first_ending(*backward) != nullptr) return codegen::generate_endings(*backward);
  }
  const auto* matmul = std::get_if<op::Matmul>(&op);
  if (matmul == nullptr || !abilities().hides_epilogues) return {};
  const auto plan = codegen::plan_epilogue(*matmul, deterministic_);
  return plan ? std::optional(codegen::generate_epilogue(*matmul, *plan)) : std::nullopt;
}

std::string GpuTarget::source_of(const KernelOp& op) const {
  return generate(op).value_or(codegen::Code{}).source;
}

int64_t GpuTarget::workspace_bytes(const KernelOp& op) const {
  if (std::holds_alternative<op::Matmul>(op)) return kernels::kGemmWorkspaceBytes;
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return attention_->workspace_bytes(shape_of(backward->forward), deterministic_);
  }
  return op_workspace_bytes(op);
}

std::string GpuTarget::kernel_name(const KernelOp& op) const {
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
int64_t GpuTarget::loss_chunk_rows(int64_t vocab) const { return vocab <= 16384 ? 32768 : 16384; }

GpuCard as_requested(GpuCard card, const KernelRequest& request) {
  if (request.portable) card.architecture = std::min<int64_t>(card.architecture, 89);
  return card;
}

const kernels::AttentionNeeds& planned_attention_needs(const GpuCard& card,
                                                       const KernelRequest& request) {
  const AttentionChoice choice =
      choose_attention(card, planning_build(), request, [&](const std::string& name) {
        return shape_obstacle(kernels::attention_needs(name), request);
      });
  return kernels::attention_needs(choice.kernel);
}

kernels::AttentionShape shape_of(const op::Attention& op) {
  return attention_shape(op.heads, op.q.rows / op.heads.length, op.window);
}

kernels::AttentionShape one_row(const kernels::AttentionNeeds& kernel,
                                const KernelRequest& request) {
  HeadLayout heads = request.heads;
  if (!takes_heads(kernel, heads)) heads.key_size = 0;
  return attention_shape(heads, 1, request.window);
}

std::string shape_obstacle(const kernels::AttentionNeeds& kernel, const KernelRequest& request) {
  const char* reason = kernel.unsupported(one_row(kernel, request));
  return reason == nullptr ? "" : reason;
}

const Body* first_ending(const op::AttentionBackward& op) {
  const auto found = std::ranges::find_if(op.endings, &Body::operator bool);
  return found == op.endings.end() ? nullptr : &*found;
}

int64_t op_workspace_bytes(const KernelOp& op) {
  if (const auto* rows = std::get_if<op::Rows>(&op))
    return codegen::plan_rows(rows->body).value().workspace_bytes;
  if (const auto* sort = std::get_if<op::Sort>(&op))
    return kernels::sort_workspace_bytes(sort->index.size());
  if (const auto* merge = std::get_if<op::MergeSlots>(&op))
    return merge->limit * size_of(DType::i32);
  if (const auto* muon = std::get_if<op::Muon>(&op)) {
    const Value shape = muon->matrices.at(0).slice.master;
    return kernels::MuonScratch(std::ssize(muon->matrices), shape.rows, shape.cols, nullptr).bytes;
  }
  return std::holds_alternative<op::Sum>(op) ? kernels::kSumWorkspaceBytes : 0;
}

}  // namespace stoker::cuda
