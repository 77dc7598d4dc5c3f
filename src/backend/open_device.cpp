#include <charconv>

#include "backend/cpu/cpu_device.h"
#include "backend/cuda/cuda_device.h"
#include "backend/gpu_plan/gpu_target.h"
#include "backend/machine.h"
#include "core/error.h"
#include "core/log.h"

namespace stoker {
namespace {

#ifdef STOKER_HAS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

int gpu_index(const std::string& name) {
  if (name == "auto" || name == "cuda") return 0;
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0) {
      return index;
    }
  }
  fail_input("train.device is '{}'; use auto, cpu, cuda or cuda:N", name);
}

}  // namespace

std::unique_ptr<Device> open_device(const std::string& name) {
  if (name == "cpu") return open_cpu_device();
  const int index = gpu_index(name);
  const GpuDriver driver = inspect_gpus();
  const std::string obstacle = gpu_obstacle(index, driver);
  if constexpr (kHasCuda) {
    if (obstacle.empty()) return cuda::open_gpu(index, driver.cards.at(index));
  }
  if (name != "auto") fail_input("train.device={}: {}", name, obstacle);
  note("using the CPU: {}", obstacle);
  return open_cpu_device();
}

std::optional<GpuCard> card_of_device(const std::string& name) {
  if (name == "cpu") return std::nullopt;
  const int index = gpu_index(name);
  const GpuDriver driver = inspect_gpus();
  if (!gpu_obstacle(index, driver).empty()) return std::nullopt;
  return driver.cards.at(index);
}

std::unique_ptr<Target> target_for(const GpuCard& card, const KernelRequest& request) {
  return std::make_unique<cuda::GpuTarget>(cuda::as_requested(card, request),
                                           cuda::planned_attention_needs(card, request),
                                           request.deterministic);
}

}  // namespace stoker
