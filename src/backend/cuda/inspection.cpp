#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <functional>
#include <sstream>

#include "backend/machine.h"
#include "core/error.h"
#include "core/nvidia_library.h"
#include "core/text.h"
#include "kernels/attention_kernels.h"

namespace stoker {
namespace {

GpuCard read_card(int index) {
  cudaDeviceProp properties{};
  kernels::check(cudaGetDeviceProperties(&properties, index), "reading the card's properties");
  const GpuCard* known = find_card(properties.name);
  GpuCard card = known != nullptr ? *known : GpuCard{};
  card.name = properties.name;
  card.architecture = 10 * properties.major + properties.minor;
  card.memory_bytes = static_cast<int64_t>(properties.totalGlobalMem);
  return card;
}

// A loaded library's functions, called without its headers.
class Probe {
 public:
  Probe(const SharedLibrary& library, VendorLibrary& facts) : library_(library), facts_(facts) {}

  template <typename Result, typename... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    void* function = library_.symbol(name);
    if (Dl_info place; dladdr(function, &place) != 0) facts_.path = place.dli_fname;
    return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
  }

  // From a number such as 91900 for 9.19.0.
  void set_version(size_t number) const {
    facts_.version = fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  }

  // For libraries with the functions PREFIXGetVersion and PREFIXGetCudartVersion.
  void read_versions(const std::string& prefix) const {
    set_version(call<size_t>((prefix + "GetVersion").c_str()));
    facts_.cuda_version = static_cast<int32_t>(call<size_t>((prefix + "GetCudartVersion").c_str()));
  }

  void read_nccl_version() const {
    int number = 0;
    call<int>("ncclGetVersion", &number);
    set_version(number);
  }

 private:
  const SharedLibrary& library_;
  VendorLibrary& facts_;
};

VendorLibrary inspect(VendorLibrary facts, const std::vector<std::string>& file_names,
                      const std::function<void(const Probe&)>& read) {
  try {
    read(Probe(open_nvidia_library(file_names), facts));
  } catch (const RunError& error) {
    facts.path.clear();
    facts.error = error.what();
  }
  return facts;
}

}  // namespace

const GpuBuild& this_build() {
  static const GpuBuild build = [] {
    GpuBuild facts = {.cuda_version = CUDART_VERSION};
    std::istringstream list(kernels::kBuiltArchitectures);
    for (std::string code; std::getline(list, code, ';');) facts.architectures.push_back(code);
    for (const auto* kernel : kernels::attention_kernels()) {
      facts.attention_kernels.emplace_back(kernel->name);
    }
    return facts;
  }();
  return build;
}

GpuDriver inspect_gpus() {
  GpuDriver driver;
  if (utsname system{}; uname(&system) == 0) {
    driver.wsl = lower_case(system.release).find("microsoft") != std::string::npos;
  }
  driver.wsl_driver_present =
      access(fmt::format("{}/libcuda.so.1", kWslDriverFolder).c_str(), R_OK) == 0;
  cudaDriverGetVersion(&driver.cuda_version);

  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    driver.error = cudaGetErrorString(status);
    return driver;
  }
  for (int index = 0; index < count; ++index) driver.cards.push_back(read_card(index));
  return driver;
}

std::vector<VendorLibrary> inspect_libraries() {
  return {
      inspect({"cuBLASLt", "matrix products", true}, nvidia_file_names("libcublasLt"),
              [](const Probe& probe) { probe.read_versions("cublasLt"); }),
      inspect({"cuDNN", "the cudnn attention kernel"}, {"libcudnn.so.9"},
              [](const Probe& probe) { probe.read_versions("cudnn"); }),
      inspect({"NCCL", "training on several GPUs"}, {"libnccl.so.2"}, &Probe::read_nccl_version),
  };
}

}  // namespace stoker
