// What a build without CUDA answers about GPUs.
#include "backend/gpu_tools.h"

#include "backend/machine.h"
#include "core/error.h"

namespace stoker {

const GpuBuild& this_build() {
  static const GpuBuild build;
  return build;
}

GpuDriver inspect_gpus() { return {}; }

std::vector<VendorLibrary> inspect_libraries() { return {}; }

std::string try_attention_on_gpu(int64_t index, const std::string& /*kernel*/,
                                 const KernelRequest& /*request*/) {
  return gpu_obstacle(index);
}

void bench_attention(const std::string& /*kernel*/, const AttentionBenchOptions& options,
                     const std::function<void(const AttentionBenchRow&)>& /*report*/) {
  fail_input("{}", gpu_obstacle(options.gpu));
}

}  // namespace stoker
