#include "backend/gpu_tools.h"

#include <algorithm>

#include "backend/cuda/attention_trial.h"
#include "core/error.h"
#include "kernels/attention_kernels.h"
#include "kernels/attention_timing.h"

namespace stoker {
namespace {

const kernels::AttentionKernel& kernel_on_gpu(int64_t index, const std::string& name) {
  const kernels::AttentionKernel* kernel = kernels::find_attention_kernel(name);
  if (kernel == nullptr) fail_input("this build has no attention kernel '{}'", name);
  kernels::check(cudaSetDevice(static_cast<int>(index)), "selecting the GPU");
  return *kernel;
}

void require_known_shape(const std::string& wanted) {
  std::string names;
  for (const auto& [name, shape] : kernels::kAttentionWorkloads) {
    if (wanted.empty() || wanted == name) return;
    names += (names.empty() ? "" : ", ") + std::string(name);
  }
  fail_input("--shape: '{}' is not known. Use one of: {}", wanted, names);
}

}  // namespace

std::string try_attention_on_gpu(int64_t index, const std::string& kernel,
                                 const KernelRequest& request) {
  try {
    return cuda::try_attention(kernel_on_gpu(index, kernel), request);
  } catch (const RunError& error) {
    return error.what();
  }
}

void bench_attention(const std::string& kernel, const AttentionBenchOptions& options,
                     const std::function<void(const AttentionBenchRow&)>& report) {
  require_known_shape(options.shape);
  for (const auto& [name, shape] : kernels::kAttentionWorkloads) {
    if (!options.shape.empty() && options.shape != name) continue;
    if (options.shape.empty() && kernel_on_gpu(options.gpu, kernel).unsupported(shape)) continue;
    AttentionBenchRow row = {.shape = name};
    try {
      const kernels::AttentionTimes times =
          kernels::time_attention(kernel_on_gpu(options.gpu, kernel), shape, options.seconds,
                                  {.deterministic = options.deterministic});
      row = {name,
             "",
             times.forward_ms,
             times.backward_ms,
             times.forward_tflops,
             times.backward_tflops};
    } catch (const RunError& error) {
      cudaGetLastError();
      row.error = error.what();
    }
    report(row);
  }
}

}  // namespace stoker
