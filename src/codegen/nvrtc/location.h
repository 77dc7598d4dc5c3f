#pragma once

#include <cstdint>
#include <string>

namespace stoker::codegen {

struct NvrtcFile {
  std::string path;
  uint64_t identity;  // differs between any two releases, and is the same for copies of one
};

// Finds libnvrtc, as a rule without loading it. The order is $STOKER_NVRTC, the toolkit that built
// this binary, NVIDIA's PyPI packages, other toolkits, and the loader's path. Throws RunError with
// how_to_install_nvrtc().
NvrtcFile find_nvrtc();

std::string how_to_install_nvrtc();

}  // namespace stoker::codegen
