#include "backend/cuda/attention_trial.h"

#include <algorithm>

#include "backend/attention_choice.h"
#include "backend/gpu_plan/gpu_target.h"
#include "core/error.h"
#include "core/log.h"
#include "kernels/attention_kernels.h"
#include "kernels/attention_problem.h"
#include "kernels/attention_reference.h"

namespace stoker::cuda {
namespace {

using kernels::AttentionKernel;
using kernels::AttentionShape;

// Several tiles of every kernel, and still milliseconds for the reference.
constexpr int64_t kTrialLength = 512;

// The model's heads on a shorter row, with a window that still hides keys if the model's does.
AttentionShape trial_shape(const AttentionKernel& kernel, const KernelRequest& request) {
  AttentionShape shape = one_row(kernel, request);
  const bool windowed = shape.window + 1 < shape.length;
  shape.length = std::min(shape.length, kTrialLength);
  if (windowed && shape.window + 1 >= shape.length) shape.window = shape.length / 2;
  return shape;
}

std::string numerical_faults(const AttentionKernel& kernel, const KernelRequest& request) {
  const kernels::AttentionProblem problem(
      kernel, trial_shape(kernel, request),
      {.deterministic = request.deterministic,
       .mean_document_length = request.document_mask ? kTrialLength / 4 : 0});
  problem.run();
  const kernels::AttentionVerdict verdict = kernels::judge_attention(problem.arguments());
  // The tests' bound is statistical, and a model's shape may have too few values to average over.
  // A broken kernel misses it by orders of magnitude.
  constexpr double kMargin = 3;
  if (verdict.worst_ratio <= kMargin) return "";
  return "its trial gave wrong numbers. " + verdict.faults.substr(0, verdict.faults.find('\n'));
}

}  // namespace

std::string try_attention(const AttentionKernel& kernel, const KernelRequest& request) {
  if (std::string obstacle = shape_obstacle(kernel, request); !obstacle.empty()) return obstacle;
  try {
    if (std::string faults = numerical_faults(kernel, request); !faults.empty()) return faults;
    if (request.heads.length > kTrialLength) {
      // Plans and launch limits depend on the length.
      kernels::AttentionProblem(kernel, one_row(kernel, request),
                                {.deterministic = request.deterministic})
          .run();
    }
    return "";
  } catch (const std::exception& error) {
    cudaGetLastError();
    if (cudaDeviceSynchronize() == cudaSuccess) return error.what();
    fail_run(
        "the {} attention kernel faulted in its trial ({}), after which CUDA needs a new process. "
        "Run again with another kernel in train.attention",
        kernel.name, error.what());
  }
}

const AttentionKernel& planned_attention(const GpuCard& card, const KernelRequest& request) {
  return *kernels::find_attention_kernel(planned_attention_needs(card, request).name);
}

const AttentionKernel& select_attention(const GpuCard& card, const KernelRequest& request) {
  const AttentionChoice choice =
      choose_attention(card, this_build(), request, [&](const std::string& name) {
        return try_attention(*kernels::find_attention_kernel(name), request);
      });
  for (const AttentionCandidate& candidate : choice.passed_over) {
    note("attention: using {} and not {}: {}", choice.kernel, candidate.kernel, candidate.obstacle);
  }
  return *kernels::find_attention_kernel(choice.kernel);
}

}  // namespace stoker::cuda
