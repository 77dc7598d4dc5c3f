#include "kernels/module.h"

#include "core/error.h"
#include "kernels/driver.h"

namespace stoker::kernels {
namespace {

void check_driver(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  STOKER_DRIVER_FUNCTION(cuGetErrorString)(status, &reason);
  fail_run("{}: {}", what, reason);
}

}  // namespace

LoadedKernel::LoadedKernel(const std::string& code, int shared_bytes)
    : shared_bytes_(shared_bytes) {
  static const auto load = STOKER_DRIVER_FUNCTION(cuModuleLoadData);
  static const auto unload = STOKER_DRIVER_FUNCTION(cuModuleUnload);
  static const auto find = STOKER_DRIVER_FUNCTION(cuModuleGetFunction);
  static const auto set = STOKER_DRIVER_FUNCTION(cuFuncSetAttribute);
  CUmodule module = nullptr;
  check_driver(load(&module, code.data()),
               "loading a generated kernel (the driver must be as new as NVRTC)");
  module_.reset(module, unload);
  CUfunction function = nullptr;
  check_driver(find(&function, module, kEntry), "finding a generated kernel");
  check_driver(set(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
               "reserving shared memory for a generated kernel");
  function_ = function;
}

int LoadedKernel::resident_blocks(int threads) const {
  static const auto count = STOKER_DRIVER_FUNCTION(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  int blocks = 0;
  check_driver(count(&blocks, static_cast<CUfunction>(function_), threads, shared_bytes_),
               "asking how many blocks fit");
  return blocks * multiprocessor_count();
}

void LoadedKernel::launch(dim3 grid, dim3 block, const void* arguments, cudaStream_t stream) const {
  static const auto start = STOKER_DRIVER_FUNCTION(cuLaunchKernel);
  void* list[] = {const_cast<void*>(arguments)};
  check_driver(start(static_cast<CUfunction>(function_), grid.x, grid.y, grid.z, block.x, block.y,
                     block.z, shared_bytes_, stream, list, nullptr),
               "launching a generated kernel");
}

}  // namespace stoker::kernels
