#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/cards.h"

// Facts about this binary and this machine, and what follows from them. The facts are plain data,
// so that tests can make up any machine. CUDA versions are numbers such as 12040 for 12.4.
namespace stoker {

struct GpuBuild {
  int32_t cuda_version = 0;                // 0 for a build without CUDA
  std::vector<std::string> architectures;  // "90a" is machine code, "80-ptx" is PTX
  std::vector<std::string> attention_kernels;
};

struct GpuDriver {
  int32_t cuda_version = 0;  // the newest that it runs; 0 when none was loaded
  std::string error;         // why the runtime could not list cards
  bool wsl = false;
  bool wsl_driver_present = false;  // in kWslDriverFolder
  std::vector<GpuCard> cards;
};

inline constexpr const char* kWslDriverFolder = "/usr/lib/wsl/lib";

struct VendorLibrary {
  std::string name;
  std::string purpose;
  bool required = false;  // for any training on a GPU
  std::string path;       // empty when it could not be loaded
  std::string error;
  std::string version;
  int32_t cuda_version = 0;  // that it was made for; 0 when it does not say
};

const GpuBuild& this_build();
// This build, or if it has no CUDA, one for every card: what a plan for a GPU assumes.
const GpuBuild& planning_build();
GpuDriver inspect_gpus();
std::vector<VendorLibrary> inspect_libraries();

// Each of these gives the cause and the fix, or nothing when all is well.
std::string card_obstacle(const GpuCard& card, const GpuBuild& build);
std::string gpu_obstacle(int64_t index, const GpuDriver& driver = inspect_gpus(),
                         const GpuBuild& build = this_build());
std::string library_obstacle(const VendorLibrary& library, const GpuBuild& build);

// The line in which Linux's driver names itself. Empty without one, as under WSL2.
std::string driver_release();

// The card that open_device would take for this train.device, without opening it.
std::optional<GpuCard> card_of_device(const std::string& name);

std::string cuda_version_text(int32_t version);

}  // namespace stoker
