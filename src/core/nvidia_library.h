#pragma once

#include <string>
#include <vector>

#include "core/shared_library.h"

// NVIDIA's libraries come from a toolkit or from PyPI, and may be shared with PyTorch.
namespace stoker {

// "libnvrtc.so.12" and the like, for each major version of CUDA that suits this build and the
// driver. A CUDA 12 build takes CUDA 13's libraries too.
std::vector<std::string> nvidia_file_names(const std::string& stem);

// The toolkit that built this program, PyPI's packages, then other toolkits. Some may not exist.
std::vector<std::string> nvidia_folders();

// Prefers a copy that the process has loaded, then LD_LIBRARY_PATH, nvidia_folders() and the rest
// of the loader's path. Throws RunError, which says how to install it.
SharedLibrary open_nvidia_library(const std::vector<std::string>& file_names);

}  // namespace stoker
