#include "backend/cuda/cuda_target.h"

#include <cmath>

#include "core/error.h"

namespace stoker::cuda {
namespace {

kernels::HeadTensor heads_of(Value value, const Bindings& at, int64_t length, int64_t size) {
  if (value.offset % 8 != 0 || value.pitch() % 8 != 0) {
    fail_input(
        "attention on a GPU needs q, k and v to start at multiples of 8 columns; slice them so");
  }
  return {at(value).data, length * value.pitch(), value.pitch(), size};
}

kernels::AttentionForward arguments_of(const op::Attention& op, const Bindings& at) {
  const HeadLayout& heads = op.heads;
  return {.shape = shape_of(op),
          .scale = 1 / std::sqrt(static_cast<float>(heads.query_size())),
          .q = heads_of(op.q, at, heads.length, heads.query_size()),
          .k = heads_of(op.k, at, heads.length, heads.query_size()),
          .v = heads_of(op.v, at, heads.length, heads.head_size),
          .out = heads_of(op.out, at, heads.length, heads.head_size),
          .log_sum_exp = at(op.log_sum_exp).as<float>(),
          .document_start = at(op.first_keys).as<int32_t>(),
          .fp8 = at(op.fp8)};
}

}  // namespace

void CudaTarget::launch(const op::Attention& op, const LaunchContext& context) const {
  attention_->forward(arguments_of(op, context.at), context.stream);
}

void CudaTarget::launch(const op::AttentionBackward& op, const LaunchContext& context) const {
  const HeadLayout& layout = op.forward.heads;
  const auto heads = [&](Value value, int64_t size) {
    return heads_of(value, context.at, layout.length, size);
  };
  kernels::BodyArguments arguments{};
  if (const Body* ending = first_ending(op))
    arguments = bind(context.code->binding, *ending, context.at, {});
  attention_->backward({.forward = arguments_of(op.forward, context.at),
                        .d_out = heads(op.d_out, layout.head_size),
                        .d_q = heads(op.gradients[0], layout.query_size()),
                        .d_k = heads(op.gradients[1], layout.query_size()),
                        .d_v = heads(op.gradients[2], layout.head_size),
                        .workspace = context.workspace.data,
                        .deterministic = is_deterministic(),
                        .out_dots = context.at(op.out_dots).as<float>(),
                        .ending = context.kernel,
                        .ending_arguments = &arguments},
                       context.stream);
}

}  // namespace stoker::cuda
