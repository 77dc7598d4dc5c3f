#include "codegen/nvrtc/nvrtc.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "codegen/nvrtc/embedded_headers.h"
#include "codegen/nvrtc/location.h"
#include "core/error.h"
#include "core/files.h"
#include "core/shared_library.h"

namespace stoker::codegen {
namespace {

template <typename Function>
void look_up(const SharedLibrary& library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(library.symbol(name));
}

}  // namespace

std::vector<std::string> common_options() {
  return {"-std=c++20", "-default-device", "--ptxas-options=--verbose",
          "--no-source-include",          // files in the working folder must not be seen
          "--modify-stack-limit=false"};  // that limit is the whole process's
}

Nvrtc::Nvrtc(const std::string& path) {
  const SharedLibrary library({path}, how_to_install_nvrtc());
  Status (*get_version)(int*, int*) = nullptr;
  Status (*count_architectures)(int*) = nullptr;
  Status (*list_architectures)(int*) = nullptr;
  look_up(library, "nvrtcVersion", get_version);
  look_up(library, "nvrtcGetNumSupportedArchs", count_architectures);
  look_up(library, "nvrtcGetSupportedArchs", list_architectures);
  look_up(library, "nvrtcGetErrorString", describe_);
  look_up(library, "nvrtcCreateProgram", create_);
  look_up(library, "nvrtcCompileProgram", compile_);
  look_up(library, "nvrtcDestroyProgram", destroy_);
  look_up(library, "nvrtcGetProgramLogSize", log_.size);
  look_up(library, "nvrtcGetProgramLog", log_.copy);
  look_up(library, "nvrtcGetCUBINSize", cubin_.size);
  look_up(library, "nvrtcGetCUBIN", cubin_.copy);
  look_up(library, "nvrtcGetPTXSize", ptx_.size);
  look_up(library, "nvrtcGetPTX", ptx_.copy);

  check(get_version(&major_, &minor_));
  if (std::pair(major_, minor_) < std::pair(12, 4)) {
    fail_run("{} is NVRTC {}, and 12.4 or later is needed. {}", path, version(),
             how_to_install_nvrtc());
  }
  int count = 0;
  check(count_architectures(&count));
  architectures_.resize(count);
  check(list_architectures(architectures_.data()));

  // NVRTC opens this by its bare name, which works off the loader's path once it is loaded.
  const std::string builtins = "libnvrtc-builtins.so." + version();
  const SharedLibrary preloaded({join_path(parent_folder(path), builtins), builtins},
                                how_to_install_nvrtc());
}

std::string Nvrtc::version() const { return fmt::format("{}.{}", major_, minor_); }

bool Nvrtc::knows(int32_t architecture) const {
  return std::ranges::find(architectures_, architecture) != architectures_.end();
}

std::vector<std::string> Nvrtc::options_for(int32_t architecture) const {
  std::vector<std::string> options = common_options();
  options.push_back(knows(architecture)
                        ? fmt::format("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : "")
                        : "-arch=compute_80");
  // NVRTC's own cache would start the driver, and skip ptxas and its report.
  if (std::pair(major_, minor_) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

KernelBinary Nvrtc::compile(const KernelSource& source) const {
  std::vector<const char*> header_texts;
  std::vector<const char*> header_names;
  for (const EmbeddedHeader& header : embedded_headers()) {
    header_texts.push_back(header.text);
    header_names.push_back(header.name);
  }
  // The file's name is fixed, since sources that differ only in name share one result.
  Program* program = nullptr;
  check(create_(&program, source.text.c_str(), "kernel.cu", static_cast<int>(header_names.size()),
                header_texts.data(), header_names.data()));
  const std::unique_ptr<Program*, decltype(destroy_)> owner(&program, destroy_);

  const std::vector<std::string> options = options_for(source.architecture);
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  const Status status = compile_(program, static_cast<int>(words.size()), words.data());

  std::string log = read(log_, program);
  std::erase(log, '\0');
  if (status != 0) {
    fail_run("NVRTC {} cannot compile the kernel {} for sm_{} ({}):\n{}", version(), source.name,
             source.architecture, describe_(status), log);
  }
  const bool is_ptx = !knows(source.architecture);
  return {read(is_ptx ? ptx_ : cubin_, program), is_ptx, std::move(log), false};
}

std::string Nvrtc::read(const Output& output, Program* program) const {
  size_t size = 0;
  check(output.size(program, &size));
  std::string bytes(size, '\0');
  check(output.copy(program, bytes.data()));
  return bytes;
}

void Nvrtc::check(Status status) const {
  if (status != 0) fail_run("NVRTC failed with {}", describe_(status));
}

}  // namespace stoker::codegen
