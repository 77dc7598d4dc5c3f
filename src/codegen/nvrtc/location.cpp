#include "codegen/nvrtc/location.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/checksum.h"
#include "core/error.h"
#include "core/files.h"
#include "core/python.h"
#include "core/shared_library.h"

namespace stoker::codegen {
namespace {

// Both are empty in a build without CUDA.
constexpr std::string_view kToolkitFolder = STOKER_TOOLKIT_FOLDER;
constexpr std::string_view kToolkitMajor = STOKER_TOOLKIT_MAJOR;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// A driver that runs this binary may be too old for the code of a later CUDA.
std::vector<std::string> file_names() {
  if (kToolkitMajor.empty()) return {"libnvrtc.so.13", "libnvrtc.so.12"};
  return {fmt::format("libnvrtc.so.{}", kToolkitMajor)};
}

std::vector<std::string> python_package_folders() {
  // A wheel's binary is site-packages/stoker/bin/stoker.
  std::vector<std::string> folders = {parent_folder(python_setup().binary) + "/../.."};
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const std::string prefix = variable(name);
    if (prefix.empty()) continue;
    for (const std::string& found : expand_pattern(prefix + "/lib/python3*/site-packages")) {
      folders.push_back(found);
    }
  }
  return folders;
}

std::vector<std::string> library_folders() {
  std::vector<std::string> folders;
  if (!kToolkitFolder.empty()) folders.emplace_back(kToolkitFolder);
  for (const std::string& packages : python_package_folders()) {
    folders.push_back(packages + "/nvidia/cu13/lib");
    folders.push_back(packages + "/nvidia/cuda_nvrtc/lib");
  }
  for (const std::string& toolkit : {variable("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (toolkit.empty()) continue;
    folders.push_back(toolkit + "/lib64");
    folders.push_back(toolkit + "/lib");
  }
  return folders;
}

std::string find_path() {
  if (std::string chosen = variable("STOKER_NVRTC"); !chosen.empty()) {
    if (is_regular_file(chosen)) return chosen;
    fail_run("STOKER_NVRTC is {}, which is not a file. {}", chosen, how_to_install_nvrtc());
  }
  for (const std::string& folder : library_folders()) {
    for (const std::string& name : file_names()) {
      if (std::string path = join_path(folder, name); is_regular_file(path)) return path;
    }
  }
  const SharedLibrary library(file_names(), how_to_install_nvrtc());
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
  return fmt::format(
      "stoker compiles its GPU kernels with NVIDIA's NVRTC. Run `pip install {}` in an active "
      "virtual environment, or set STOKER_NVRTC to the path of {}",
      kToolkitMajor == "12" ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc~=13.0",
      file_names().front());
}

}  // namespace stoker::codegen
