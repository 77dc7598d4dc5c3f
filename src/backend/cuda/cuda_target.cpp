#include "backend/cuda/cuda_target.h"

#include <cmath>

#include "core/error.h"

namespace stoker::cuda {
namespace {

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

}  // namespace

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
                        .deterministic = is_deterministic(),
                        .out_dots = context.at(op.out_dots).as<float>(),
                        .ending = context.kernel,
                        .ending_arguments = &arguments},
                       context.stream);
}

}  // namespace stoker::cuda
