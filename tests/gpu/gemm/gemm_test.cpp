// Every compiled Hopper matmul against float64.
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>

#include "gpu/gemm/truth.h"
#include "kernels/gemm_problem.h"
#include "kernels/vendor/cublas.h"

namespace stoker::kernels {
namespace {

using enum ActivationKind;
using enum DType;
using enum MatmulLayout;

// Half a unit in the last place.
double rounding_of(DType type) {
  if (is_fp8(type)) return type == e4m3 ? 0x1p-4 : 0x1p-3;
  return type == bf16 ? 0x1p-8 : 0x1p-23;
}

// Relative to a typical result: FP8's short accumulator, approximate tanh and sines, or fp32 sums.
double noise_of(const Gemm& gemm) {
  if (is_fp8(gemm.a.dtype)) return 0x1p-6;
  return gemm.activation == none && !gemm.rotary_table ? 0x1p-13 : 0x1p-9;
}

// Half the gap between FP8's subnormal values, which is its rounding near zero.
double underflow_of(DType type) {
  if (!is_fp8(type)) return 0;
  return type == e4m3 ? 0x1p-10 : 0x1p-17;
}

std::string describe(const GemmCase& spec) {
  const char* layout = spec.layout == nt ? "nt" : spec.layout == nn ? "nn" : "tt";
  return fmt::format("m {}, n {}, k {}, {} {}, epilogue: {}", spec.shape.m, spec.shape.n,
                     spec.shape.k, name_of(spec.type), layout, spec.epilogue());
}

void expect_within(const char* name, const Tensor& tensor, const Matrix& truth, double relative,
                   double absolute, const Fp8Scale* scale = nullptr) {
  const std::string faults = find_faults(download(tensor, scale), truth, relative, absolute);
  EXPECT_TRUE(faults.empty()) << "output '" << name << "': " << faults;
  std::vector<uint8_t> guard(GemmProblem::kGuardBytes);
  cudaMemcpy(guard.data(), tensor.as<char>() + tensor.bytes(), guard.size(), cudaMemcpyDefault);
  EXPECT_EQ(std::ranges::count(guard, 0xFF), std::ssize(guard)) << name << " was overrun";
}

void expect_close(const char* name, const Gemm& gemm, const Tensor& tensor, const Matrix& truth,
                  const Fp8Scale* scale = nullptr) {
  if (!tensor) return;
  const double absolute = noise_of(gemm) * truth.root_mean_square() +
                          underflow_of(tensor.dtype) * download(scale).scale;
  expect_within(name, tensor, truth, rounding_of(tensor.dtype), absolute, scale);
}

// Odds span many powers of ten, so each is held to its own size. An error in a score is a relative
// error in its odds, and the GPU's tanh is within 2^-11.
void expect_right_odds(const Gemm& gemm, const GemmTruth& truth) {
  const double noise = 0x1p-12 + gemm.odds.cap * 0x1p-11;
  expect_within("odds", gemm.out, truth.out, rounding_of(bf16) + noise, 0);
  expect_within("sums", gemm.odds.sums, truth.odds_sums, noise, 0);
}

void expect_right_norm(const Gemm& gemm, const GemmTruth& truth) {
  if (gemm.fp8.transposed) {
    expect_close("transposed", gemm, gemm.fp8.transposed, transposed(truth.out), gemm.fp8.scale);
  }
  if (!gemm.norm.backward) {
    expect_close("rstd", gemm, gemm.norm.rstd, truth.rstd);
    expect_close("x", gemm, gemm.norm.x, truth.x);
    expect_close("a", gemm, gemm.mix.a, truth.mix_a);
  } else if (gemm.mix.a_scale) {
    expect_close("d_b", gemm, gemm.mix.d_b, truth.d_b);
    const double typical_sum = truth.out.largest_magnitude() * std::sqrt(gemm.mix.a.size());
    EXPECT_NEAR(download(gemm.mix.d_a_scale), truth.d_a_scale, typical_sum * noise_of(gemm));
    EXPECT_NEAR(download(gemm.mix.d_b_scale), truth.d_b_scale, typical_sum * noise_of(gemm));
  }
}

void expect_outputs(const Gemm& gemm, const GemmTruth& truth) {
  if (gemm.odds.sums) return expect_right_odds(gemm, truth);
  expect_close("out", gemm, gemm.out, truth.out);
  expect_close("fp8", gemm, gemm.fp8.plain, truth.out, gemm.fp8.scale);
  expect_close("preactivation", gemm, gemm.preactivation, truth.preactivation);
  expect_close("head_rstd", gemm, gemm.head_rstd, truth.head_rstd);
  expect_close("column_sums", gemm, gemm.column_sums, truth.column_sums);
  if (gemm.head_dots.dots)
    expect_within("dots", gemm.head_dots.dots, head_dots_truth(gemm), 0, 1e-3);
  if (gemm.norm.rstd) expect_right_norm(gemm, truth);
  if (gemm.fp8) {
    const double amax = truth.out.largest_magnitude();
    EXPECT_NEAR(download(gemm.fp8.scale).amax, amax, amax * noise_of(gemm));
  }
}

void expect_right(const Gemm& gemm) {
  const GemmTruth truth = gemm_truth(gemm);
  hopper_gemm(gemm, nullptr);
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  expect_outputs(gemm, truth);
}

void expect_right(const GemmCase& spec) {
  SCOPED_TRACE(describe(spec));
  expect_right(GemmProblem(spec).gemm());
}

// One row; ragged on every side; and several tiles for every block. Then the same where blocks keep
// b.
void expect_right_at_awkward_sizes(GemmCase spec) {
  const int64_t unit = is_fp8(spec.type) ? 16 : 8;
  const int64_t halves = spec.activation == swiglu && !spec.derivative ? 2 : 1;
  for (const ProductShape shape : {ProductShape{1, unit, unit},
                                   {333, 384 + unit, 1152 + unit},
                                   {51'000, 2 * unit, 128 + unit}}) {
    spec.shape = {shape.m, shape.n * halves, shape.k};
    expect_right(spec);
  }
  if (!is_fp8(spec.type)) return;
  for (const ProductShape shape :
       {ProductShape{13'001, 416, 272}, {1, 224, 512}, {19'000, 160, 400}}) {
    spec.shape = shape;
    expect_right(spec);
  }
}

class HopperGemm : public testing::Test {
 protected:
  void SetUp() override {
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    if (major != 9) GTEST_SKIP() << "needs a Hopper GPU";
    // Freed matrices are kept for reuse, since faulting in new pages is slow and serial.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  }
};

class HopperEpilogue : public HopperGemm, public testing::WithParamInterface<DType> {
 protected:
  static GemmCase forward() { return {.type = GetParam()}; }
  static GemmCase backward() {
    return is_fp8(GetParam()) ? GemmCase{.type = e5m2} : GemmCase{.layout = nn};
  }
};

TEST_P(HopperEpilogue, Plain) {
  expect_right_at_awkward_sizes(forward());
  expect_right_at_awkward_sizes(backward());
}

TEST_P(HopperEpilogue, Residual) {
  for (GemmCase spec : {forward(), backward()}) {
    spec.bias = spec.residual = true;
    expect_right_at_awkward_sizes(spec);
  }
}

TEST_P(HopperEpilogue, Activations) {
  for (const ActivationKind activation : {relu_squared, gelu, swiglu}) {
    GemmCase spec = forward();
    spec.activation = activation;
    spec.bias = true;
    spec.out = spec.type;
    expect_right_at_awkward_sizes(spec);
    spec.bias = false;
    spec.out = bf16;
    spec.shape = {130, 160, 64};
    expect_right(spec);
  }
}

TEST_P(HopperEpilogue, Derivatives) {
  for (const ActivationKind activation : {relu_squared, gelu, swiglu}) {
    GemmCase spec = backward();
    spec.activation = activation;
    spec.derivative = true;
    spec.out = spec.type;
    expect_right_at_awkward_sizes(spec);
  }
}

// In the last shape a warp's tiles lie in different columns.
void expect_right_column_sums(GemmCase spec) {
  spec.column_sums = true;
  expect_right_at_awkward_sizes(spec);
  spec.shape = {7'500, 528, 32};
  expect_right(spec);
}

TEST_P(HopperEpilogue, ColumnSums) { expect_right_column_sums(backward()); }

TEST_P(HopperEpilogue, ColumnSumsOfADerivative) {
  GemmCase spec = backward();
  spec.activation = gelu;
  spec.derivative = true;
  spec.out = spec.type;
  expect_right_column_sums(spec);
}

TEST_P(HopperEpilogue, HeadDots) {
  for (const int64_t head_size : {64, 128}) {
    for (const auto& [m, heads, k] : {ProductShape{1, 1, 16}, {333, 5, 1168}, {9'001, 4, 144}}) {
      GemmCase spec = backward();
      spec.shape = {m, heads * head_size, k};
      spec.dotted_head_size = head_size;
      expect_right(spec);
      spec.column_sums = true;
      expect_right(spec);
    }
  }
}

TEST_P(HopperEpilogue, Rotary) {
  for (const int64_t head_size : {64, 128}) {
    for (const bool head_norm : {false, true}) {
      GemmCase spec = forward();
      spec.heads = {.heads = head_norm ? 2 : 3,
                    .kv_heads = 1,
                    .head_size = head_size,
                    .length = head_norm ? 1025 : 75};
      spec.head_norm = head_norm;
      spec.bias = !head_norm;
      spec.shape = {head_norm ? 2050 : 300, spec.heads.packed_width(), head_norm ? 144 : 1168};
      expect_right(spec);
    }
  }
}

// Two ragged tiles with a long sum; several tiles for every block, with a sum of one stage; and an
// even number of heads, for which FP8 keeps b.
TEST_P(HopperEpilogue, ValueEmbedding) {
  for (const auto& [m, heads, k] : {ProductShape{150, 3, 1168}, {7'500, 3, 48}, {7'500, 2, 400}}) {
    GemmCase spec = forward();
    spec.heads = {.heads = heads, .kv_heads = 2, .head_size = 128, .length = 75};
    spec.head_norm = spec.value_embedding = true;
    spec.bias = m == 150;
    spec.shape = {m, spec.heads.packed_width(), k};
    SCOPED_TRACE(describe(spec));
    const GemmProblem problem(spec);
    const Gemm& gemm = problem.gemm();
    Gemm without = gemm;
    without.value_embedding = {};
    GemmTruth truth = gemm_truth(without);
    hopper_gemm(without, nullptr);
    expect_outputs(without, truth);
    add_value_embedding(gemm.value_embedding, download(gemm.out), truth.out);
    for (const Tensor& output : {gemm.out, gemm.head_rstd}) {
      check(cudaMemset(output.data, 0xFF, output.bytes()), "poisoning the result");
    }
    hopper_gemm(gemm, nullptr);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    expect_outputs(gemm, truth);
  }
}

// A row in one tile; in the most tiles; and in five, with a second tile for some consumers.
void expect_right_norms(GemmCase spec, bool mix) {
  spec.norm = true;
  spec.mix = mix;
  spec.residual = mix || !spec.derivative;
  for (const ProductShape shape : {ProductShape{16, 16, 16}, {333, 1024, 528}, {7'440, 528, 48}}) {
    spec.shape = shape;
    spec.out = shape.m % 16 != 0 ? bf16 : spec.derivative ? e5m2 : e4m3;
    expect_right(spec);
  }
}

GemmCase gradient_of(GemmCase spec) {
  spec.derivative = true;
  return spec;
}

TEST_P(HopperEpilogue, Norm) { expect_right_norms(forward(), false); }
TEST_P(HopperEpilogue, NormOfMix) { expect_right_norms(forward(), true); }
TEST_P(HopperEpilogue, NormGradient) { expect_right_norms(gradient_of(backward()), false); }
TEST_P(HopperEpilogue, NormOfMixGradient) { expect_right_norms(gradient_of(backward()), true); }

// Training also asks for these: layers with a gate keep a norm's result in bf16 beside its FP8
// copies, and the last layer's mix is the first to add to the embedding's gradient.
TEST_P(HopperEpilogue, NormsWithOtherOptionalOperands) {
  for (GemmCase spec : {forward(), gradient_of(backward())}) {
    spec.shape = {400, 512, 144};
    spec.norm = spec.mix = spec.residual = true;
    const GemmProblem in_bf16(spec);
    spec.out = spec.derivative ? e5m2 : e4m3;
    SCOPED_TRACE(describe(spec));
    const GemmProblem in_fp8(spec);
    Gemm gemm = in_bf16.gemm();
    gemm.fp8 = in_fp8.gemm().fp8;
    gemm.mix.d_b_so_far = {};
    if (!spec.derivative) gemm.mix.a = gemm.fp8.plain = {};
    expect_right(gemm);
  }
}

std::string bytes_of(const Tensor& tensor) {
  std::string bytes(tensor.bytes(), 0);
  check(cudaMemcpy(bytes.data(), tensor.data, bytes.size(), cudaMemcpyDefault), "downloading");
  return bytes;
}

// Each launch finds SMs held by the other stream's, as it would by NCCL's kernels, and so starts
// with only some of a row's tiles running.
TEST_P(HopperEpilogue, NormsGiveTheSameBitsOnASharedGpu) {
  GemmCase spec = forward();
  spec.shape = {32'768, 512, 2048};
  spec.norm = spec.residual = true;
  const GemmProblem problems[] = {GemmProblem(spec), GemmProblem(spec)};
  std::string alone[2];
  cudaStream_t streams[2] = {};
  for (int i = 0; i < 2; ++i) {
    const Gemm& gemm = problems[i].gemm();
    hopper_gemm(gemm, nullptr);
    alone[i] = bytes_of(gemm.out);
    check(cudaMemset(gemm.out.data, 0xFF, gemm.out.bytes()), "poisoning the result");
    check(cudaStreamCreate(&streams[i]), "making a stream");
  }
  for (int launch = 0; launch < 20; ++launch) {
    hopper_gemm(problems[launch % 2].gemm(), streams[launch % 2]);
  }
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(bytes_of(problems[i].gemm().out) == alone[i]);
    cudaStreamDestroy(streams[i]);
  }
}

INSTANTIATE_TEST_SUITE_P(Types, HopperEpilogue, testing::Values(bf16, e4m3),
                         [](const auto& test) { return name_of(test.param); });

// The padding starts within a pair of columns, within a tile, and before the last tile.
TEST_F(HopperGemm, SoftmaxOdds) {
  for (const float cap : {0.0F, 15.0F}) {
    for (const auto& [shape, vocab] : {std::pair{ProductShape{1, 8, 8}, 3},
                                       {{333, 392, 1160}, 383},
                                       {{9'000, 512, 136}, 512},
                                       {{130, 320, 64}, 301}}) {
      expect_right({.shape = shape, .odds_vocab = vocab, .odds_cap = cap});
    }
  }
}

TEST_F(HopperGemm, OddsStayFiniteAgainstAHopelessTarget) {
  const GemmProblem problem({.shape = {2, 256, 64}, .odds_vocab = 256});
  const float scores[] = {-110, -1000};
  check(
      cudaMemcpy(problem.gemm().odds.target_scores.data, scores, sizeof scores, cudaMemcpyDefault),
      "setting the targets' scores");
  expect_right(problem.gemm());
}

TEST_F(HopperGemm, OddsAndReluSquaredKeepANan) {
  const ProductShape shape{1, 256, 64};
  const GemmProblem odds({.shape = shape, .odds_vocab = 256});
  const GemmProblem relu({.shape = shape, .type = e4m3, .out = e4m3, .activation = relu_squared});
  for (const Gemm& gemm : {odds.gemm(), relu.gemm()}) {
    check(cudaMemset(gemm.a.data, 0xFF, 2), "making a NaN");
    hopper_gemm(gemm, nullptr);
  }
  EXPECT_TRUE(std::isnan(download(odds.gemm().out)[0][0]));
  EXPECT_TRUE(std::isnan(download(relu.gemm().fp8.scale).amax));
}

// As in a softmax's gradient, a fifth of this sum is in terms that are 2^-15 of the first.
TEST_F(HopperGemm, CublasKeepsTinyFp8TermsWhenAsked) {
  constexpr int64_t kTerms = 8192;
  const GemmProblem problem({.shape = {256, 128, kTerms}, .type = e5m2, .has_tiny_terms = true});
  const Gemm& gemm = problem.gemm();
  check(cudaMemset(gemm.a.data, float_to_fp8(0x1p-5F, e5m2), gemm.a.bytes()), "filling a");
  check(cudaMemset2D(gemm.a.data, kTerms, float_to_fp8(0x1p10F, e5m2), 1, gemm.a.rows),
        "filling a");
  check(cudaMemset(gemm.b.data, float_to_fp8(1, e4m3), gemm.b.bytes()), "filling b");
  const GemmTruth truth = gemm_truth(gemm);
  Cublas cublas;
  for (int algorithm = 0; algorithm < cublas.algorithm_count(gemm); ++algorithm) {
    cublas.gemm(gemm, nullptr, algorithm);
    expect_within("out", gemm.out, truth.out, 0.02, 0);
  }
}

TEST_F(HopperGemm, ResidualMayBeTheOutput) {
  const GemmProblem problem({.shape = {3000, 520, 200}, .residual = true});
  Gemm gemm = problem.gemm();
  gemm.out = gemm.residual;
  expect_right(gemm);
}

TEST_F(HopperGemm, Fp8DerivativeMayReadBf16) {
  GemmCase spec{.shape = {333, 400, 144}, .activation = relu_squared, .derivative = true};
  const GemmProblem in_bf16(spec);
  spec.type = e5m2;
  const GemmProblem problem(spec);
  Gemm gemm = problem.gemm();
  gemm.saved = in_bf16.gemm().saved;
  gemm.saved_scale = nullptr;
  expect_right(gemm);
}

TEST_F(HopperGemm, ReluSquaredMayWriteBf16BesideFp8) {
  for (const DType type : {e4m3, e5m2}) {
    GemmCase spec{.shape = {333, 400, 144},
                  .type = type,
                  .activation = relu_squared,
                  .derivative = type == e5m2};
    const GemmProblem in_bf16(spec);
    spec.out = type;
    const GemmProblem in_fp8(spec);
    Gemm gemm = in_bf16.gemm();
    gemm.fp8 = in_fp8.gemm().fp8;
    expect_right(gemm);
  }
}

// Sums left in the workspace by one launch must not satisfy the next.
TEST_F(HopperGemm, NormInAReplayedGraph) {
  const GemmProblem problem({.shape = {2000, 512, 64}, .residual = true, .norm = true});
  const Gemm& gemm = problem.gemm();
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamCreate(&stream), "making a stream");
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "recording");
  hopper_gemm(gemm, stream);
  check(cudaStreamEndCapture(stream, &graph), "recording");
  check(cudaGraphInstantiate(&replay, graph), "preparing the graph");
  for (int launch = 0; launch < 2; ++launch) {
    const GemmTruth truth = gemm_truth(gemm);
    check(cudaGraphLaunch(replay, stream), "replaying");
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    expect_outputs(gemm, truth);
    check(cudaMemset(gemm.residual.data, 0, gemm.residual.bytes()), "changing the rows' sums");
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

TEST_F(HopperGemm, WideProductsGoBandByBand) { expect_right({.shape = {260, 2312, 2048}}); }

std::vector<GemmCase> weight_gradients(const ProductShape& shape) {
  return {{shape, tt, e5m2, f32},
          {shape, nn, e5m2, f32},
          {shape, tt, e4m3, f32},
          {shape, nn, e4m3, f32}};
}

TEST_F(HopperGemm, WeightGradients) {
  for (const ProductShape shape : {ProductShape{16, 16, 16}, {400, 272, 4112}, {1040, 4112, 48}}) {
    for (GemmCase spec : weight_gradients(shape)) {
      spec.accumulate = shape.m != 400;
      expect_right(spec);
    }
  }
}

// With no workspace a deterministic product cannot be sliced, so one block makes the whole sum.
TEST_F(HopperGemm, LongFp8SumsKeepTheirPrecision) {
  const GemmProblem problem({{48, 32, 131'072}, tt, e4m3, f32});
  Gemm gemm = problem.gemm();
  gemm.deterministic = true;
  gemm.workspace = {};
  expect_right(gemm);
}

TEST_F(HopperGemm, DeterministicWeightGradientsRepeatExactly) {
  for (GemmCase spec : weight_gradients({144, 272, 8'208})) {
    spec.deterministic = true;
    SCOPED_TRACE(describe(spec));
    const GemmProblem problem(spec);
    expect_right(problem.gemm());
    const Matrix first = download(problem.gemm().out);
    hopper_gemm(problem.gemm(), nullptr);
    EXPECT_TRUE(download(problem.gemm().out).values == first.values);
  }
}

}  // namespace
}  // namespace stoker::kernels
