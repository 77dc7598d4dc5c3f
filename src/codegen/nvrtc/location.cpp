#include "codegen/nvrtc/location.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "core/checksum.h"
#include "core/error.h"
#include "core/files.h"
#include "core/nvidia_library.h"

namespace stoker::codegen {
namespace {

std::string find_path() {
  if (const char* chosen = std::getenv("STOKER_NVRTC"); chosen != nullptr && *chosen != '\0') {
    if (is_regular_file(chosen)) return chosen;
    fail_run("STOKER_NVRTC is {}, which is not a file. {}", chosen, how_to_install_nvrtc());
  }
  const std::vector<std::string> names = nvidia_file_names("libnvrtc");
  for (const std::string& folder : nvidia_folders()) {
    for (const std::string& name : names) {
      if (std::string path = join_path(folder, name); is_regular_file(path)) return path;
    }
  }
  const SharedLibrary library(names, how_to_install_nvrtc());
  Dl_info info{};
  dladdr(library.symbol("nvrtcVersion"), &info);
  return info.dli_fname;
}

// The first page of the library holds its build id, which tells patch releases apart too.
uint64_t identity_of(const std::string& path) {
  const MappedFile file(path);
  Checksum sum;
  sum.add(file.bytes().substr(0, 4096));
  sum.add_number(file.size());
  return sum.value();
}

}  // namespace

NvrtcFile find_nvrtc() {
  const std::string path = find_path();
  return {path, identity_of(path)};
}

std::string how_to_install_nvrtc() {
  const std::string file = nvidia_file_names("libnvrtc").front();
  return fmt::format(
      "stoker compiles its GPU kernels with NVIDIA's NVRTC. Run `pip install {}` in an active "
      "virtual environment, or set STOKER_NVRTC to the path of {}",
      file.ends_with(".12") ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc~=13.0", file);
}

}  // namespace stoker::codegen
