#include "core/error.h"
#include "kernels/sm90/attention/passes.h"

namespace stoker::kernels {
namespace {

void require_runnable(const AttentionForward& pass) {
  if (const char* reason = kHopperNeeds.unsupported(pass.shape))
    fail_run("hopper attention: {}", reason);
  if (!(pass.scale > 0)) fail_run("hopper attention: the scale, {}, must be positive", pass.scale);
}

}  // namespace

const AttentionKernel& hopper_attention() {
  // The backward pass adds in a fixed order whether or not the caller asks for that.
  static const AttentionKernel kernel = {
      kHopperNeeds,
      [](const AttentionForward& pass, cudaStream_t stream) {
        require_runnable(pass);
        hopper::attention_forward(pass, stream);
      },
      [](const AttentionBackward& pass, cudaStream_t stream) {
        require_runnable(pass.forward);
        hopper::attention_backward(pass, stream);
      },
  };
  return kernel;
}

}  // namespace stoker::kernels
