#include "backend/cuda/op_kernels.h"

#include "core/error.h"
#include "kernels/portable/ops/cross_entropy.h"
#include "kernels/portable/ops/embedding.h"
#include "kernels/portable/ops/norm.h"
#include "kernels/portable/ops/odds_loss.h"
#include "kernels/portable/ops/optimizers.h"
#include "kernels/portable/ops/rotary.h"
#include "kernels/portable/ops/tokens.h"

namespace stoker::cuda {
namespace {

static_assert(op::Muon::kMostMatrices <= kernels::Muon::kMostMatrices);
static_assert(op::QuantizeGroup::kMostMembers <= kernels::kLargestQuantizeGroup);

void require_multiple(const char* what, int64_t size, int64_t multiple) {
  if (size % multiple == 0) return;
  fail_input("{} is {}, but a GPU needs a multiple of {}", what, size, multiple);
}

kernels::Mix bind(const op::Mix& op, const Bindings& at) {
  return {at(op.a), at(op.b), at(op.a_scale), at(op.b_scale), at(op.out)};
}

kernels::MixBackward bind(const op::MixBackward& op, const Bindings& at) {
  return {at(op.d_out),     at(op.a),          at(op.b),   at(op.a_scale),
          at(op.b_scale),   at(op.d_b_so_far), at(op.d_a), at(op.d_b),
          at(op.d_a_scale), at(op.d_b_scale),  at(op.fp8)};
}

kernels::Norm bind(const op::Norm& op, const Bindings& at) {
  return {at(op.x),    at(op.gain), at(op.bias), at(op.out),
          at(op.mean), at(op.rstd), op.epsilon,  at(op.fp8)};
}

kernels::NormBackward bind(const op::NormBackward& op, const Bindings& at) {
  return {at(op.d_out),       at(op.x),           at(op.gain),       at(op.mean),
          at(op.rstd),        op.x_is_normalized, at(op.d_x_so_far), at(op.d_x),
          at(op.d_gain),      at(op.d_bias),      at(op.fp8),        at(op.d_x_column_sums),
          at(op.d_out_scales)};
}

kernels::Quantize bind(const op::Quantize& op, const Bindings& at) {
  if (op.fp8.transposed) require_multiple("the row count of an FP8 matrix", op.x.rows, 16);
  return {at(op.x), at(op.fp8)};
}

kernels::HeadRotation bind(const op::HeadRotation& rotation, const Bindings& at) {
  require_multiple("model.head_size", rotation.heads.head_size, 16);
  return {at(rotation.table), rotation.heads, at(rotation.rstd), rotation.epsilon};
}

}  // namespace

void launch(const op::Embed& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::embed(at(op.tokens), at(op.table), at(op.positions), at(op.out), context.stream);
}

void launch(const op::SortTokens& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::sort_tokens(at(op.tokens), op.vocab, at(op.order), context.workspace, context.stream);
}

void launch(const op::EmbedBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::embed_backward(at(op.tokens), at(op.order), at(op.d_out), at(op.d_table),
                          at(op.d_positions), context.workspace, context.stream);
}

void launch(const op::TableNormBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::table_norm_backward(at(op.d_out), at(op.table), at(op.d_table), op.epsilon,
                               context.stream);
}

void launch(const op::Norm& op, const LaunchContext& context) {
  kernels::norm(bind(op, context.at), context.stream);
}

void launch(const op::NormBackward& op, const LaunchContext& context) {
  kernels::norm_backward(bind(op, context.at), context.workspace, context.stream);
}

void launch(const op::Mix& op, const LaunchContext& context) {
  kernels::mix(bind(op, context.at), context.stream);
}

void launch(const op::MixBackward& op, const LaunchContext& context) {
  kernels::mix_backward(bind(op, context.at), context.workspace, context.stream);
}

void launch(const op::MixNorm& op, const LaunchContext& context) {
  kernels::mix_norm(bind(op.mix, context.at), bind(op.norm, context.at), context.stream);
}

void launch(const op::MixNormBackward& op, const LaunchContext& context) {
  kernels::mix_norm_backward(bind(op.norm, context.at), bind(op.mix, context.at), context.workspace,
                             context.stream);
}

void launch(const op::Activation& op, const LaunchContext& context) {
  kernels::activation(op.kind, context.at(op.x), context.at(op.out), context.stream);
}

void launch(const op::ActivationBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::activation_backward(op.kind, at(op.d_out), at(op.saved), at(op.d_x), context.stream);
}

void launch(const op::Rotary& op, const LaunchContext& context) {
  kernels::rotary(context.at(op.qkv), bind(op.rotation, context.at), context.stream);
}

void launch(const op::RotaryBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::rotary_backward(at(op.d_qkv), at(op.qkv), bind(op.rotation, at), at(op.fp8),
                           context.stream);
}

void launch(const op::ColumnSum& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::column_sum(at(op.x), at(op.x_scale).as<Fp8Scale>(), at(op.total), context.workspace,
                      context.stream);
}

void launch(const op::Gate& op, const LaunchContext& context) {
  require_multiple("model.gate_channels", op.weight.cols, 8);
  kernels::gate(context.at(op.x), context.at(op.weight), context.at(op.out), context.stream);
}

void launch(const op::GateBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::gate_backward(
      {at(op.d_out), at(op.out), at(op.x), at(op.weight), at(op.d_x), at(op.d_weight)},
      context.workspace, context.stream);
}

void launch(const op::ValueEmbed& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::value_embed(at(op.qkv), at(op.tokens), at(op.table), at(op.gate), op.heads,
                       context.stream);
}

void launch(const op::ValueEmbedBackward& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::value_embed_backward({at(op.d_qkv), at(op.tokens), at(op.order), at(op.table),
                                 at(op.gate), op.heads, at(op.d_gate), at(op.d_table)},
                                context.workspace, context.stream);
}

void launch(const op::DocumentStarts& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::document_starts(at(op.tokens), op.length, op.separator, at(op.starts), context.stream);
}

void launch(const op::CrossEntropy& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::cross_entropy({at(op.logits), at(op.targets), at(op.row_loss), op.vocab, op.cap,
                          op.gradient_scale, at(op.fp8)},
                         context.stream);
}

void launch(const op::TargetScores& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::target_scores(at(op.x), at(op.weight), at(op.targets), op.cap, at(op.scores),
                         context.stream);
}

void launch(const op::OddsLoss& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::odds_loss({at(op.odds), at(op.sums), at(op.target_scores), at(op.targets),
                      at(op.row_loss), at(op.row_scales), op.cap, op.gradient_scale},
                     context.stream);
}

void launch(const op::ScaleRows& op, const LaunchContext& context) {
  kernels::scale_rows(context.at(op.x), context.at(op.scales), context.at(op.out), context.stream);
}

void launch(const op::Quantize& op, const LaunchContext& context) {
  kernels::quantize(bind(op, context.at), context.stream);
}

void launch(const op::QuantizeGroup& op, const LaunchContext& context) {
  std::vector<kernels::Quantize> members;
  members.reserve(op.members.size());
  for (const op::Quantize& member : op.members) members.push_back(bind(member, context.at));
  kernels::quantize_group(members, context.stream);
}

void launch(const op::Sum& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::sum(at(op.x), op.squares, at(op.total), context.workspace, context.stream);
}

void launch(const op::Zero& op, const LaunchContext& context) {
  const Tensor out = context.at(op.out);
  kernels::check(cudaMemsetAsync(out.data, 0, out.bytes(), context.stream), "zero");
}

void launch(const op::Cast& op, const LaunchContext& context) {
  kernels::cast(context.at(op.x), context.at(op.out), context.stream);
}

void launch(const op::AdamW& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::adamw(
      {at(op.slice.master), at(op.slice.gradient), at(op.slice.weights), at(op.first_moment),
       at(op.second_moment), at(op.settings).as<UpdateSettings>(), op.rule},
      context.stream);
}

void launch(const op::Muon& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  std::vector<kernels::MuonMatrix> matrices;
  matrices.reserve(op.matrices.size());
  for (const auto& [slice, momentum, variance] : op.matrices) {
    matrices.push_back({at(slice.master).as<float>(), at(slice.gradient).as<float>(),
                        at(slice.weights).data, at(momentum).as<float>(),
                        at(variance).as<float>()});
  }
  const Value shape = op.matrices.at(0).slice.master;
  kernels::muon({shape.rows, shape.cols, matrices, at(op.settings).as<UpdateSettings>(), op.rule},
                context.cublas, context.workspace, context.stream);
}

namespace {

struct WorkspaceBytes {
  int64_t operator()(const auto&) const { return 0; }
  int64_t operator()(const op::SortTokens& op) const {
    return kernels::sort_tokens_workspace_bytes(op.tokens.size());
  }
  int64_t operator()(const op::EmbedBackward& op) const {
    return kernels::table_gradient_workspace_bytes(op.d_out.rows, op.d_table.cols);
  }
  int64_t operator()(const op::ValueEmbedBackward& op) const {
    return kernels::table_gradient_workspace_bytes(op.d_qkv.rows, op.d_table.cols);
  }
  int64_t operator()(const op::NormBackward& op) const {
    return kernels::norm_backward_workspace_bytes(op.d_out.rows, op.d_out.cols);
  }
  int64_t operator()(const op::MixNormBackward& op) const { return (*this)(op.norm); }
  int64_t operator()(const op::MixBackward&) const { return kernels::kMixBackwardWorkspaceBytes; }
  int64_t operator()(const op::ColumnSum& op) const {
    return kernels::column_sum_workspace_bytes(op.x.rows, op.total.size());
  }
  int64_t operator()(const op::GateBackward& op) const {
    return kernels::column_sum_workspace_bytes(op.x.rows, op.weight.size());
  }
  int64_t operator()(const op::Sum&) const { return kernels::kSumWorkspaceBytes; }
  int64_t operator()(const op::Muon& op) const {
    const Value shape = op.matrices.at(0).slice.master;
    return kernels::muon_workspace_bytes(std::ssize(op.matrices), shape.rows, shape.cols);
  }
};

bool norm_can_write(const Fp8Values& fp8) {
  const Value& transposed = fp8.transposed;
  return !transposed ||
         (transposed.rows <= kernels::kWidestTransposingNorm && transposed.cols % 16 == 0);
}

struct CanFuse {
  bool operator()(const auto&) const { return false; }
  bool operator()(const op::Norm& op) const { return norm_can_write(op.fp8); }
  bool operator()(const op::NormBackward& op) const { return norm_can_write(op.fp8); }
  bool operator()(const op::MixNorm& op) const {
    return op.mix.a.cols <= kernels::kWidestMixedNorm && norm_can_write(op.norm.fp8);
  }
  bool operator()(const op::MixNormBackward& op) const {
    return op.norm.d_out.cols <= kernels::kWidestMixedNorm && !op.norm.fp8 &&
           !op.norm.d_x_column_sums && !op.norm.d_out_scales && norm_can_write(op.mix.fp8);
  }
  bool operator()(const op::MixBackward& op) const { return !op.fp8.transposed; }
  bool operator()(const op::RotaryBackward& op) const { return !op.fp8.transposed; }
  bool operator()(const op::CrossEntropy& op) const { return !op.fp8.transposed; }
  bool operator()(const op::Quantize&) const { return true; }
};

}  // namespace

int64_t op_workspace_bytes(const Op& op) { return std::visit(WorkspaceBytes{}, op); }

bool op_can_fuse(const Op& op) { return std::visit(CanFuse{}, op); }

}  // namespace stoker::cuda
