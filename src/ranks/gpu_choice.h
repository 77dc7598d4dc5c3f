#pragma once

#include <cstdint>
#include <string>

#include "ranks/placement.h"

namespace stoker {

struct GpuChoice {
  int64_t index = 0;    // among those that the rank sees
  std::string warning;  // empty when all is well
};

// The GPU of a rank that sees one or more. Throws InputError when there is none left for it.
GpuChoice choose_gpu(const Placement& place, int64_t visible);

}  // namespace stoker
