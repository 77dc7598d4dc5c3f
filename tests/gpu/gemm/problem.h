#pragma once

#include <string>

#include "core/arithmetic.h"
#include "core/random.h"
#include "gpu/engine/on_gpu.h"
#include "kernels/device_buffer.h"
#include "kernels/gemm.h"

namespace stoker::kernels {

struct GemmCase {
  ProductShape shape;
  MatmulLayout layout = MatmulLayout::nt;
  DType type = DType::bf16;  // of a
  DType out = DType::bf16;
  bool bias = false;
  bool residual = false;
  bool accumulate = false;
  int64_t gap = 0;  // elements between rows, as in a slice of a wider matrix
};

std::string describe(const GemmCase& spec);

// Random inputs and a poisoned output, in one block of the GPU's memory. Poison also fills the gaps
// between rows and kGuardBytes after each tensor, so that a stray read or write shows.
class Problem {
 public:
  static constexpr int64_t kGuardBytes = 4096;

  explicit Problem(const GemmCase& spec);

  std::byte* memory() const { return memory_.as<std::byte>(); }
  Fp8Scale* add_scale(float value);

  Gemm gemm;

 private:
  Tensor poisoned(DType type, int64_t rows, int64_t cols, int64_t gap = 0);
  Tensor random(DType type, int64_t rows, int64_t cols, int64_t gap, float deviation = 1);

  DeviceBuffer memory_{256 * kMiB};
  int64_t used_ = 0;
  Random random_{0, "matmul"};
};

class OnHopper : public testing::OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (gpu && gpu->card()->architecture != 90) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

}  // namespace stoker::kernels
