#pragma once

#include <map>
#include <string>

#include "backend/cards.h"
#include "backend/cuda/op_kernels.h"
#include "backend/device.h"
#include "backend/gpu_plan/matmul_forms.h"
#include "kernels/gemm.h"

namespace stoker::cuda {

// Runs matmuls, each on the fastest implementation that has its epilogue. The first launch of a
// new shape times the candidates, and the winners are kept in the user's cache folder.
class MatmulLauncher {
 public:
  // When deterministic, nothing is timed, so that every run picks alike.
  MatmulLauncher(GpuCard card, int64_t cublas_version, const KernelRequest& request);

  void launch(const op::Matmul& op, const LaunchContext& context);

  // Writes new winners to the cache. Failing to costs only time, so it is logged.
  void save_choices();

 private:
  int choose(const op::Matmul& op, const LaunchContext& context);
  void launch_with(int choice, const op::Matmul& op, const LaunchContext& context) const;

  GpuCard card_;
  bool deterministic_;
  MatmulChoice preferred_;
  std::string cache_path_;
  std::map<std::string, int> choices_;
  bool has_new_choices_ = false;
};

}  // namespace stoker::cuda
