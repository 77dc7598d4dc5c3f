#pragma once

#include <cuda.h>

namespace stoker::kernels {

// Asked of the runtime, so that the program starts on machines without libcuda.
void* driver_function(const char* name);

}  // namespace stoker::kernels

#define STOKER_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&name)>(::stoker::kernels::driver_function(#name))
