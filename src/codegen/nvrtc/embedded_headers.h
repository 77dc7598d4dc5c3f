#pragma once

#include <span>

namespace stoker::codegen {

struct EmbeddedHeader {
  const char* name;  // as it is included, such as "kernels/ptx/tma.cuh"
  const char* text;
};

// All that a generated kernel may include. This folder's CMakeLists.txt has the list.
std::span<const EmbeddedHeader> embedded_headers();

}  // namespace stoker::codegen
