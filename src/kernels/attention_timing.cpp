#include "kernels/attention_timing.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/timing.h"

namespace stoker::kernels {

AttentionTimes time_attention(const AttentionKernel& kernel, const AttentionShape& shape,
                              double seconds, const AttentionProblemOptions& options) {
  if (const char* reason = kernel.unsupported(shape)) fail_run("{}", reason);
  const AttentionProblem problem(kernel, shape, options);
  const double forward_ms = median_milliseconds([&] { problem.forward(); }, seconds);
  const double backward_ms = median_milliseconds([&] { problem.backward(); }, seconds);

  int64_t pairs = 0;
  for (int64_t query = 0; query < shape.length; ++query) pairs += std::min(query, shape.window) + 1;
  const double billions = static_cast<double>(pairs * shape.batch * shape.heads) / 1e9;
  const auto forward_flops = static_cast<double>(2 * shape.query_size() + 2 * shape.head_size);
  const auto backward_flops = static_cast<double>(6 * shape.query_size() + 4 * shape.head_size);
  return {forward_ms, backward_ms, billions * forward_flops / forward_ms,
          billions * backward_flops / backward_ms};
}

}  // namespace stoker::kernels
