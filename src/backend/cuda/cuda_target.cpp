#include "backend/cuda/cuda_target.h"

#include <cmath>

#include "backend/cuda/matmul.h"
#include "backend/cuda/op_kernels.h"
#include "kernels/vendor/cublas.h"

namespace stoker::cuda {
namespace {

kernels::AttentionShape shape_of(const op::Attention& op) {
  const HeadLayout& heads = op.heads;
  return {op.qkv.rows / heads.length,
          heads.length,
          heads.heads,
          heads.kv_heads,
          heads.head_size,
          op.window};
}

// The heads that start at `column` of a (tokens, channels) matrix.
kernels::HeadTensor heads_at(Tensor matrix, int64_t column, const HeadLayout& heads) {
  if (!matrix) return {};
  return {matrix.as<uint16_t>() + column, heads.length * matrix.cols, matrix.cols, heads.head_size};
}

std::array<kernels::HeadTensor, 3> unpack(Tensor qkv, const HeadLayout& heads) {
  return {heads_at(qkv, 0, heads), heads_at(qkv, heads.query_width(), heads),
          heads_at(qkv, heads.query_width() + heads.kv_width(), heads)};
}

kernels::AttentionForward arguments_of(const op::Attention& op, const Bindings& at) {
  const auto [q, k, v] = unpack(at(op.qkv), op.heads);
  return {.shape = shape_of(op),
          .scale = 1 / std::sqrt(static_cast<float>(op.heads.head_size)),
          .q = q,
          .k = k,
          .v = v,
          .out = heads_at(at(op.out), 0, op.heads),
          .log_sum_exp = at(op.log_sum_exp).as<float>(),
          .document_start = at(op.document_starts).as<int32_t>()};
}

}  // namespace

bool CudaTarget::can_fuse(const Op& op) const {
  if (const auto* fused = std::get_if<op::MatmulNorm>(&op))
    return has_kernel_for(*fused, card_, deterministic_);
  if (const auto* fused = std::get_if<op::MatmulNormBackward>(&op))
    return has_kernel_for(*fused, card_, deterministic_);
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return (!backward->rotation.table || attention_->fuses_rotation(shape_of(backward->forward))) &&
           (!backward->out_dots || attention_->takes_out_dots) && !backward->fp8.transposed &&
           (!backward->fp8 || backward->fp8.plain.dtype == DType::e5m2);
  }
  const auto* matmul = std::get_if<op::Matmul>(&op);
  if (matmul == nullptr) return op_can_fuse(op);
  if (matmul->column_sums && deterministic_) return false;
  // Over a longer sum, cuBLASLt's lead on our kernel outweighs the pass that the dots spare.
  constexpr int64_t kLongestDottedBytes = 1536;
  if (matmul->head_dots.dots && matmul->k() * size_of(matmul->a.dtype) > kLongestDottedBytes)
    return false;
  const MatmulKernels able = kernels_for(*matmul, card_);
  return able.cublas || able.hopper;
}

int64_t CudaTarget::workspace_bytes(const Op& op) const {
  static_assert(kernels::Cublas::kWorkspaceBytes >= kernels::kGemmWorkspaceBytes);
  if (matmul_in(op) != nullptr) return kernels::Cublas::kWorkspaceBytes;
  if (const auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    return attention_->workspace_bytes(shape_of(backward->forward), deterministic_);
  }
  return op_workspace_bytes(op);
}

std::string CudaTarget::kernel_name(const Op& op) const {
  if (const auto* matmul = std::get_if<op::Matmul>(&op)) {
    const MatmulKernels able = kernels_for(*matmul, card_);
    if (!able.cublas) return "hopper";
    return able.hopper && !deterministic_ ? "hopper or cublaslt" : "cublaslt";
  }
  if (matmul_in(op) != nullptr) return "hopper";
  const bool is_attention = std::holds_alternative<op::Attention>(op) ||
                            std::holds_alternative<op::AttentionBackward>(op);
  return is_attention ? attention_->name : "portable";
}

// Enough rows for the head's input gradient, which is narrow, to fill the card several times.
int64_t CudaTarget::loss_chunk_rows(int64_t vocab) const { return vocab <= 16384 ? 32768 : 16384; }

void CudaTarget::launch(const op::Attention& op, const Bindings& at, cudaStream_t stream) const {
  attention_->forward(arguments_of(op, at), stream);
}

void CudaTarget::launch(const op::AttentionBackward& op, const Bindings& at, Tensor workspace,
                        cudaStream_t stream) const {
  const auto [d_q, d_k, d_v] = unpack(at(op.d_qkv), op.forward.heads);
  attention_->backward({.forward = arguments_of(op.forward, at),
                        .d_out = heads_at(at(op.d_out), 0, op.forward.heads),
                        .d_q = d_q,
                        .d_k = d_k,
                        .d_v = d_v,
                        .workspace = workspace.data,
                        .deterministic = deterministic_,
                        .out_dots = at(op.out_dots).as<float>(),
                        .rotary_table = at(op.rotation.table).as<float>(),
                        .head_rstd = at(op.rotation.rstd).as<float>(),
                        .fp8 = at(op.fp8)},
                       stream);
}

}  // namespace stoker::cuda
