#pragma once

#include <map>
#include <string>

#include "backend/cards.h"
#include "backend/cuda/op_kernels.h"
#include "backend/device.h"
#include "kernels/gemm.h"

namespace stoker::cuda {

// Which implementations can run a matmul with its whole epilogue.
struct MatmulKernels {
  bool cublas = false;
  bool hopper = false;
};

// Needs no GPU.
MatmulKernels kernels_for(const op::Matmul& op, const GpuCard& card, bool deterministic);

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
