#pragma once

#include "backend/device.h"

// Only in builds with CUDA.
namespace stoker::cuda {

// The caller has made sure that GPU number `index` can be used.
std::unique_ptr<Device> open_gpu(int index, const GpuCard& card);

}  // namespace stoker::cuda
