// Hopper's FP8 weight gradient against float64.
#include "gpu/gemm/problem.h"
#include "gpu/gemm/truth.h"

namespace stoker::kernels {
namespace {

using enum DType;
using enum MatmulLayout;
using HopperWeightGradient = OnHopper;

void expect_right(const Gemm& gemm) {
  const Matrix truth = truth_of(gemm);
  hopper_weight_gradient(gemm, nullptr);
  expect_close(gemm, truth);
}

std::vector<GemmCase> cases_of(const ProductShape& shape) {
  return {{shape, tt, e5m2, f32},
          {shape, nn, e5m2, f32},
          {shape, tt, e4m3, f32},
          {shape, nn, e4m3, f32}};
}

TEST_F(HopperWeightGradient, IsRightAtAwkwardSizes) {
  for (const ProductShape shape :
       {ProductShape{16, 16, 16}, {400, 272, 4112}, {1040, 4112, 48}, {560, 624, 2064}}) {
    for (GemmCase spec : cases_of(shape)) {
      spec.accumulate = shape.m != 400;
      SCOPED_TRACE(describe(spec));
      expect_right(Problem(spec).gemm);
    }
  }
}

// With no workspace a deterministic product cannot be sliced, so one block makes the whole sum.
TEST_F(HopperWeightGradient, LongSumsKeepTheirPrecision) {
  Problem problem({{48, 32, 131'072}, tt, e4m3, f32});
  problem.gemm.deterministic = true;
  problem.gemm.workspace = {};
  expect_right(problem.gemm);
}

TEST_F(HopperWeightGradient, RepeatsExactlyWhenDeterministic) {
  for (const GemmCase& spec : cases_of({144, 272, 8'208})) {
    SCOPED_TRACE(describe(spec));
    Problem problem(spec);
    problem.gemm.deterministic = true;
    expect_right(problem.gemm);
    const std::vector<uint8_t> first = bytes_of(problem.gemm.out);
    hopper_weight_gradient(problem.gemm, nullptr);
    EXPECT_TRUE(bytes_of(problem.gemm.out) == first);
  }
}

}  // namespace
}  // namespace stoker::kernels
