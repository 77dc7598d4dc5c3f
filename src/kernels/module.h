#pragma once

#include <memory>
#include <string>

#include "kernels/launch.h"

namespace stoker::kernels {

// A kernel that was compiled at run time, loaded on the current device.
class LoadedKernel {
 public:
  static constexpr const char* kEntry = "stoker_kernel";

  // `code` is a cubin or PTX.
  LoadedKernel(const std::string& code, int shared_bytes);

  // How many blocks of that size the card runs at once.
  int resident_blocks(int threads) const;

  // The kernel takes one struct.
  void launch(dim3 grid, dim3 block, const void* arguments, cudaStream_t stream) const;

 private:
  std::shared_ptr<void> module_;
  void* function_ = nullptr;
  int shared_bytes_;
};

}  // namespace stoker::kernels
