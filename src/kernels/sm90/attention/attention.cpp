#include <algorithm>

#include "core/arithmetic.h"
#include "core/error.h"
#include "kernels/sm90/attention/passes.h"

namespace stoker::kernels {
namespace {

// Addresses are 64-bit, but positions and tiles are counted in 32 bits.
constexpr int64_t kMostCounted = int64_t{1} << 28;

const char* unsupported(const AttentionShape& shape) {
  if (shape.head_size < 8 || shape.head_size > 128 || shape.head_size % 8 != 0) {
    return "its head sizes are the multiples of 8 up to 128";
  }
  if (shape.batch < 1 || shape.length < 1 || shape.heads < 1 || shape.kv_heads < 1) {
    return "the batch, the length and the head counts must be positive";
  }
  if (shape.heads % shape.kv_heads != 0) return "the KV heads must divide the query heads";
  if (shape.window < 0) return "the window must not be negative";
  if (shape.length > kMostCounted ||
      ceil_div(shape.length, 64) > kMostCounted / shape.batch / shape.heads) {
    return "the batch has more than 2^28 positions or tiles";
  }
  return nullptr;
}

bool takes_ending(const AttentionShape& shape) { return shape.head_size == 128; }

void require_runnable(const AttentionForward& pass) {
  if (const char* reason = unsupported(pass.shape)) fail_run("hopper attention: {}", reason);
  if (!(pass.scale > 0)) fail_run("hopper attention: the scale, {}, must be positive", pass.scale);
}

}  // namespace

const AttentionKernel& hopper_attention() {
  // The backward pass adds in a fixed order whether or not the caller asks for that.
  static const AttentionKernel kernel = {
      .name = "hopper",
      .unsupported = unsupported,
      .workspace_bytes = [](const AttentionShape& shape,
                            bool) { return hopper::attention_workspace_bytes(shape); },
      .forward =
          [](const AttentionForward& pass, cudaStream_t stream) {
            require_runnable(pass);
            hopper::attention_forward(pass, stream);
          },
      .backward =
          [](const AttentionBackward& pass, cudaStream_t stream) {
            require_runnable(pass.forward);
            hopper::attention_backward(pass, stream);
          },
      .takes_ending = takes_ending,
      .takes_out_dots = true,
  };
  return kernel;
}

}  // namespace stoker::kernels
