#include "core/nvidia_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>
#include <string_view>

#include "core/error.h"
#include "core/files.h"
#include "core/python.h"

namespace stoker {
namespace {

// Both are empty in a build without CUDA, and the folder is empty in a portable one.
constexpr std::string_view kToolkitFolder = STOKER_TOOLKIT_FOLDER;
constexpr std::string_view kToolkitMajor = STOKER_TOOLKIT_MAJOR;

std::vector<std::string> folders_in(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream list(value == nullptr ? "" : value);
  std::vector<std::string> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.push_back(folder);
  }
  return folders;
}

bool driver_predates_cuda_13() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* ask = driver == nullptr ? nullptr : dlsym(driver, "cuDriverGetVersion");
  int version = 0;
  return ask != nullptr && reinterpret_cast<int (*)(int*)>(ask)(&version) == 0 && version < 13000;
}

std::vector<std::string> python_package_folders() {
  std::vector<std::string> folders = folders_in("STOKER_NVIDIA_PACKAGES");
  // A wheel's binary is site-packages/stoker/bin/stoker.
  folders.push_back(parent_folder(python_setup().binary) + "/../../nvidia");
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    for (const std::string& prefix : folders_in(variable)) {
      for (const std::string& found : expand_pattern(prefix + "/lib/python3*/site-packages")) {
        folders.push_back(found + "/nvidia");
      }
    }
  }
  return folders;
}

}  // namespace

std::vector<std::string> nvidia_file_names(const std::string& stem) {
  std::vector<std::string> names = {
      fmt::format("{}.so.{}", stem, kToolkitMajor.empty() ? "12" : kToolkitMajor)};
  if (names.front().ends_with(".12") && !driver_predates_cuda_13())
    names.push_back(stem + ".so.13");
  return names;
}

std::vector<std::string> nvidia_folders() {
  std::vector<std::string> folders;
  if (!kToolkitFolder.empty()) folders.emplace_back(kToolkitFolder);
  for (const std::string& packages : python_package_folders()) {
    for (const char* package : {"cu13", "cublas", "cuda_nvrtc", "cuda_runtime", "cudnn", "nccl"}) {
      folders.push_back(fmt::format("{}/{}/lib", packages, package));
    }
  }
  std::vector<std::string> toolkits = folders_in("CUDA_HOME");
  toolkits.emplace_back("/usr/local/cuda");
  for (const std::string& toolkit : toolkits) {
    folders.push_back(toolkit + "/lib64");
    folders.push_back(toolkit + "/lib");
  }
  return folders;
}

SharedLibrary open_nvidia_library(const std::vector<std::string>& file_names) {
  std::vector<std::string> choices;
  for (const std::string& name : file_names) {
    if (dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr) choices.push_back(name);
  }
  for (const auto& folders : {folders_in("LD_LIBRARY_PATH"), nvidia_folders()}) {
    for (const std::string& folder : folders) {
      for (const std::string& name : file_names) {
        if (std::string path = join_path(folder, name); is_regular_file(path)) {
          choices.push_back(std::move(path));
        }
      }
    }
  }
  choices.insert(choices.end(), file_names.begin(), file_names.end());
  const char* extra =
      kToolkitMajor == "12" ? "[cuda12] or [cuda13], to match any PyTorch" : "[cuda13]";
  return {choices, fmt::format("Install stoker with the extra {}, or add the library's folder to "
                               "LD_LIBRARY_PATH",
                               extra)};
}

}  // namespace stoker
