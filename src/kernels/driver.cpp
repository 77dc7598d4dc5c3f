#include "kernels/driver.h"

#include "core/error.h"
#include "kernels/launch.h"

namespace stoker::kernels {

void* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found), name);
#endif
  if (found != cudaDriverEntryPointSuccess) {
    fail_run("the NVIDIA driver lacks {}; install one for CUDA 12 or later", name);
  }
  return function;
}

}  // namespace stoker::kernels
