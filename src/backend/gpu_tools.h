#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "backend/device.h"

// What `doctor` and `bench` ask of a GPU. Check gpu_obstacle(index) first.
namespace stoker {

// Launches the kernel and checks its numbers. Gives the reason when it fails, else nothing.
std::string try_attention_on_gpu(int64_t index, const std::string& kernel,
                                 const KernelRequest& request);

struct AttentionBenchOptions {
  int64_t gpu = 0;
  std::string shape;  // empty for all
  double seconds = 0.3;
  bool deterministic = false;
};

struct AttentionBenchRow {
  std::string shape;
  std::string error;  // when the kernel could not be timed
  double forward_ms = 0;
  double backward_ms = 0;
  double forward_tflops = 0;
  double backward_tflops = 0;
};

// Times one kernel of the build on the named shapes.
void bench_attention(const std::string& kernel, const AttentionBenchOptions& options,
                     const std::function<void(const AttentionBenchRow&)>& report);

}  // namespace stoker
