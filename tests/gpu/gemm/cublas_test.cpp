// Every algorithm that cuBLASLt offers, since timing may pick any, against float64.
#include "kernels/vendor/cublas.h"

#include "gpu/gemm/problem.h"
#include "gpu/gemm/truth.h"

namespace stoker::kernels {
namespace {

using enum DType;
using enum MatmulLayout;

class CublasGemm : public testing::OnGpu {
 protected:
  // An algorithm may round the pieces of its sum to bf16. A wrong operand is off by the whole rms.
  void expect_right(const GemmCase& spec) {
    if (is_fp8(spec.type) && !gpu->card()->has_fp8()) return;
    SCOPED_TRACE(describe(spec));
    Cublas cublas;
    for (int algorithm = 0, count = 1; algorithm < count; ++algorithm) {
      SCOPED_TRACE(algorithm);
      const Problem problem(spec);
      const Matrix truth = truth_of(problem.gemm);
      count = cublas.algorithm_count(problem.gemm);
      cublas.gemm(problem.gemm, nullptr, algorithm);
      if (spec.out == f32) {
        expect_close(problem.gemm, truth);
      } else {
        expect_within(problem.gemm.out, truth, 0x1p-8, 0x1p-5 * truth.root_mean_square());
      }
    }
  }

  static constexpr ProductShape kShape{336, 400, 144};
};

TEST_F(CublasGemm, AddsABiasAndAResidual) {
  for (const DType type : {bf16, e4m3}) {
    expect_right({.shape = kShape, .type = type, .bias = true});
    expect_right({.shape = kShape, .type = type, .residual = true});
    expect_right({.shape = kShape, .type = type, .bias = true, .residual = true});
  }
}

TEST_F(CublasGemm, TakesSlicesOfWiderMatrices) {
  expect_right({.shape = kShape, .bias = true, .residual = true, .gap = 8});
  expect_right({.shape = kShape, .layout = nn, .gap = 8});
  expect_right({.shape = kShape, .layout = tn, .out = f32, .accumulate = true, .gap = 8});
  expect_right({.shape = kShape, .type = e4m3, .bias = true, .residual = true, .gap = 16});
  expect_right({.shape = kShape, .type = e5m2, .out = f32, .accumulate = true, .gap = 16});
}

// The gaps keep the alignment, so the strides alone tell these products apart.
TEST_F(CublasGemm, PlansEachStrideAnew) {
  Cublas cublas;
  for (const int64_t gap : {0, 128}) {
    const Problem problem({.shape = {256, 128, 128}, .layout = tn, .out = f32, .gap = gap});
    cublas.gemm(problem.gemm, nullptr);
    expect_close(problem.gemm, truth_of(problem.gemm));
  }
}

// As in a softmax's gradient, a fifth of this sum is in terms that are 2^-15 of the first.
TEST_F(CublasGemm, KeepsTinyFp8TermsWhenAsked) {
  if (!gpu->card()->has_fp8()) GTEST_SKIP() << "this card has no FP8";
  constexpr int64_t kTerms = 8192;
  Problem problem({.shape = {256, 128, kTerms}, .type = e5m2});
  Gemm& gemm = problem.gemm;
  gemm.has_tiny_terms = true;
  check(cudaMemset(gemm.a.data, float_to_fp8(0x1p-5F, e5m2), gemm.a.bytes()), "filling a");
  check(cudaMemset2D(gemm.a.data, kTerms, float_to_fp8(0x1p10F, e5m2), 1, gemm.a.rows),
        "filling a");
  check(cudaMemset(gemm.b.data, float_to_fp8(1, e4m3), gemm.b.bytes()), "filling b");
  const Matrix truth = truth_of(gemm);
  Cublas cublas;
  for (int algorithm = 0; algorithm < cublas.algorithm_count(gemm); ++algorithm) {
    cublas.gemm(gemm, nullptr, algorithm);
    expect_within(gemm.out, truth, 0.02, 0);
  }
}

}  // namespace
}  // namespace stoker::kernels
