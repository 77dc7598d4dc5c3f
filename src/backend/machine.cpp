#include "backend/machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

namespace stoker {
namespace {

constexpr const char* kCpuOption = "train.device=cpu trains on the CPU";

int32_t major_of(int32_t cuda_version) { return cuda_version / 1000; }

// Machine code runs on later cards of its own generation, and on one card alone with the suffix a.
bool has_machine_code(const GpuCard& card, const GpuBuild& build) {
  return std::ranges::any_of(build.architectures, [&](const std::string& code) {
    const int32_t number = std::stoi(code);
    if (code.ends_with("-ptx")) return false;
    if (code.ends_with('a')) return number == card.architecture;
    return number / 10 == card.architecture / 10 && number <= card.architecture;
  });
}

bool has_ptx(const GpuCard& card, const GpuBuild& build) {
  return std::ranges::any_of(build.architectures, [&](const std::string& code) {
    return code.ends_with("-ptx") && std::stoi(code) <= card.architecture;
  });
}

std::string no_cuda_message() {
  return fmt::format(
      "this build has no GPU code. Install the CUDA toolkit (12.4 or newer) and build again; {}",
      kCpuOption);
}

std::string update_advice(const GpuDriver& driver, const GpuBuild& build) {
  std::string advice =
      fmt::format("Update the {}NVIDIA driver to one for CUDA {}", driver.wsl ? "Windows " : "",
                  cuda_version_text(build.cuda_version));
  if (driver.cuda_version < 12040) return advice;
  return fmt::format("{}, or build with the CUDA {} toolkit", advice,
                     cuda_version_text(driver.cuda_version));
}

std::string wsl_advice(const GpuDriver& driver) {
  if (!driver.wsl_driver_present) {
    return fmt::format(
        "Under WSL2 the driver comes from Windows and appears in {}: install it there, never "
        "inside Linux, then run `wsl --shutdown`",
        kWslDriverFolder);
  }
  return fmt::format(
      "Under WSL2 the driver is in {}: put that first in LD_LIBRARY_PATH, and remove any NVIDIA "
      "driver installed inside Linux",
      kWslDriverFolder);
}

std::string driver_obstacle(const GpuDriver& driver, const GpuBuild& build) {
  if (driver.cuda_version == 0) {
    return fmt::format("no NVIDIA driver could be loaded. {}; {}",
                       driver.wsl ? wsl_advice(driver)
                                  : "If the machine has a card, install its driver, and start a "
                                    "container with --gpus all",
                       kCpuOption);
  }
  if (major_of(driver.cuda_version) < major_of(build.cuda_version)) {
    return fmt::format("the driver runs CUDA {} at most and this build uses {}. {}",
                       cuda_version_text(driver.cuda_version),
                       cuda_version_text(build.cuda_version), update_advice(driver, build));
  }
  if (!driver.cards.empty()) return "";
  return fmt::format("the driver offers no card ({}). {}; {}", driver.error,
                     driver.wsl ? wsl_advice(driver)
                                : "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and reboot if the "
                                  "driver has just been updated",
                     kCpuOption);
}

}  // namespace

const GpuBuild& planning_build() {
  static const GpuBuild release = {13000, {"90a", "80-ptx"}, {"hopper", "portable"}};
  return this_build().cuda_version != 0 ? this_build() : release;
}

std::string driver_release() {
  std::string line;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), line);
  return line;
}

std::string cuda_version_text(int32_t version) {
  return fmt::format("{}.{}", major_of(version), version % 1000 / 10);
}

std::string card_obstacle(const GpuCard& card, const GpuBuild& build) {
  if (!card.has_bf16()) {
    return fmt::format("the {} (sm_{}) has no bf16, which came with sm_80. Use a newer card; {}",
                       card.name, card.architecture, kCpuOption);
  }
  if (build.cuda_version == 0) return no_cuda_message();
  if (has_machine_code(card, build) || has_ptx(card, build)) return "";
  std::string held;
  for (const std::string& code : build.architectures) held += (held.empty() ? "" : ", ") + code;
  return fmt::format(
      "this build holds code for {} and none for the {} (sm_{}). Build again with "
      "-DSTOKER_CUDA_ARCHS=release",
      held, card.name, card.architecture);
}

std::string gpu_obstacle(int64_t index, const GpuDriver& driver, const GpuBuild& build) {
  if (build.cuda_version == 0) return no_cuda_message();
  if (std::string obstacle = driver_obstacle(driver, build); !obstacle.empty()) return obstacle;
  if (index < 0 || index >= std::ssize(driver.cards)) {
    return fmt::format("there is no GPU {}. Use cuda:0 to cuda:{}", index, driver.cards.size() - 1);
  }
  const GpuCard& card = driver.cards[index];
  if (std::string obstacle = card_obstacle(card, build); !obstacle.empty()) return obstacle;
  // A driver runs machine code from a later minor version of CUDA, but cannot compile its PTX.
  if (!has_machine_code(card, build) && driver.cuda_version < build.cuda_version) {
    return fmt::format(
        "this build holds only PTX for the {}, and a driver for CUDA {} cannot compile it. {}",
        card.name, cuda_version_text(driver.cuda_version), update_advice(driver, build));
  }
  return "";
}

std::string library_obstacle(const VendorLibrary& library, const GpuBuild& build) {
  if (library.path.empty()) return library.error;
  const int32_t major = major_of(build.cuda_version);
  if (library.cuda_version == 0 || major_of(library.cuda_version) >= major) return "";
  return fmt::format(
      "{} was made for CUDA {} and this build uses {}. Put the folder of a {} for CUDA {} first in "
      "LD_LIBRARY_PATH",
      library.path, cuda_version_text(library.cuda_version), cuda_version_text(build.cuda_version),
      library.name, major);
}

}  // namespace stoker
