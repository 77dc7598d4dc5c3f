#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <functional>

#include "compile/graph.h"

namespace stoker {

// A few hand-written kernels and their tensors, to be run on the GPU and by the CPU backend in f32.
class OpCase {
 public:
  using Fill = std::function<float(int64_t index)>;

  Value filled(int64_t rows, int64_t cols, DType dtype, Fill fill);
  Value random(int64_t rows, int64_t cols, DType dtype = DType::bf16, float spread = 1,
               float center = 0);
  Value scalar(float value);
  Value tokens(int64_t rows, int64_t vocab);  // a few are very common, as in text
  // Starts as NaN, so that an element which is not written shows.
  Value result(int64_t rows, int64_t cols, DType dtype = DType::bf16);

  struct Copies {
    bool plain = false;
    bool transposed = false;
    DType dtype = DType::e4m3;
    float largest = 16;  // the magnitude that the scale is set for
  };
  Fp8Values fp8(int64_t rows, int64_t cols, const Copies& copies);

  void add(KernelOp op) { ops_.push_back(std::move(op)); }

  // Beyond its format's rounding, each element may be off by this share of its tensor's root mean
  // square. Raise it only where the GPU rounds an intermediate value.
  double noise = 2e-4;

  // Every tensor equals the CPU's, nothing outside them is written, and a second run, from a CUDA
  // graph, gives the same bits.
  void check() const;

 private:
  Graph tensors_{DType::bf16};
  std::vector<Fill> fills_;
  std::vector<KernelOp> ops_;
};

#define CHECK_CASE(test, ...)                            \
  {                                                      \
    SCOPED_TRACE(#test ": " + fmt::format(__VA_ARGS__)); \
    (test).check();                                      \
  }

class GpuOps : public testing::Test {
 protected:
  void SetUp() override;
};

}  // namespace stoker
