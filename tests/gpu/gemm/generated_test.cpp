// The generated Hopper matmul: its main loop against float64, and what no single run on ordinary
// numbers shows. The engine's tests hold the models' epilogues to the CPU's.
#include <gmock/gmock.h>

#include <cmath>

#include "compile/compiler.h"
#include "gpu/gemm/problem.h"
#include "gpu/gemm/truth.h"
#include "model/layers.h"

namespace stoker::kernels {
namespace {

using enum DType;
using enum MatmulLayout;

constexpr double kEpsilon = 0.01;

// From a * b^T + residual to the result.
using Formula = Expr (*)(Expr sum);

Expr norm(Expr sum) { return rms_norm(sum, kEpsilon); }

Expr relu_squared_in_fp8(Expr sum) {
  return make(*sum.graph, {ir::Op::quantize, {square(relu(sum)).id}, sum.shape()});
}

// A problem's matmul as a program, on the device's own stream.
class Generated {
 public:
  Generated(Device& gpu, const GemmCase& spec, Formula formula = nullptr) : problem(spec) {
    const Target& target = gpu.select_kernels({.attention = "portable",
                                               .heads = {1, 1, 64, 64},
                                               .window = 64,
                                               .matmul = MatmulChoice::hopper});
    Graph schedule(bf16);
    if (formula != nullptr) {
      compile_formula(formula, schedule, target);
    } else {
      schedule.append(op::Matmul{.layout = gemm.layout,
                                 .a = value_of(gemm.a),
                                 .b = value_of(gemm.b),
                                 .out = value_of(gemm.out)});
    }
    matmul_ = std::get<op::Matmul>(schedule.nodes.front().op);
    matmul_.a_scale = value_of(gemm.a_scale);
    matmul_.b_scale = value_of(gemm.b_scale);
    schedule.nodes.front().op = matmul_;
    EXPECT_THAT(target.kernel_name(matmul_), ::testing::HasSubstr("hopper"));

    Bindings at{.plan = plan_memory(schedule, target)};
    arena_ = DeviceBuffer(at.plan.arena_bytes);
    at.arena = arena_.as<std::byte>();
    at.regions.at(static_cast<size_t>(Region::io)) = problem.memory();
    at.regions.at(static_cast<size_t>(Region::fp8_scales)) =
        reinterpret_cast<std::byte*>(cast_scale);
    program_ = gpu.compile(schedule, at);
    check(cudaDeviceSynchronize(), "preparing a matmul");
  }

  // The first launches the kernels, and later ones replay a CUDA graph. None waits.
  void run() const { program_->run(); }

  const Body& body() const { return matmul_.body; }

  Problem problem;
  const Gemm& gemm = problem.gemm;
  Fp8Scale* const cast_scale = problem.add_scale(0.7F);

 private:
  Value value_of(const Tensor& tensor) const {
    if (!tensor) return {};
    const int64_t offset = (tensor.as<std::byte>() - problem.memory()) / size_of(tensor.dtype);
    return {static_cast<int32_t>(Region::io),
            tensor.dtype,
            offset,
            tensor.rows,
            tensor.cols,
            tensor.stride};
  }

  Value value_of(const Fp8Scale* scale) const {
    return value_of({const_cast<Fp8Scale*>(scale), f32, 1, 2});
  }

  void compile_formula(Formula formula, Graph& schedule, const Target& target) const {
    const Frame frame{
        .tokens = gemm.a.rows,
        .bound = {value_of(gemm.a), value_of(gemm.b), value_of(gemm.residual), value_of(gemm.out)},
        .fp8_sites = {{"result", e4m3}}};
    ir::Graph graph;
    const auto input = [&](int64_t number, int64_t rows) {
      return make(graph,
                  {.op = ir::Op::input, .shape = {rows, frame.bound.at(number).cols}, .a = number});
    };
    const Expr product = matmul(input(0, ir::kTokens), input(1, gemm.b.rows), "product");
    const Expr result = formula(gemm.residual ? product + input(2, ir::kTokens) : product);
    graph.roots = {graph.add({ir::Op::output, {result.id}, result.shape(), 3})};
    compile_into(schedule, graph, frame, target);
  }

  op::Matmul matmul_;
  DeviceBuffer arena_;
  std::unique_ptr<Program> program_;
};

void fill(const Tensor& tensor, uint8_t byte) {
  check(cudaMemset(tensor.data, byte, tensor.bytes()), "filling a matrix");
  check(cudaDeviceSynchronize(), "filling a matrix");
}

class HopperGemm : public OnHopper {
 protected:
  void expect_right(const GemmCase& spec) {
    SCOPED_TRACE(describe(spec));
    const Generated matmul(*gpu, spec);
    matmul.run();
    expect_close(matmul.gemm, truth_of(matmul.gemm));
  }

  // One row; ragged on every side; and several tiles for every block. Then the same where blocks
  // keep b.
  void expect_right_at_awkward_sizes(MatmulLayout layout, DType type) {
    const int64_t unit = is_fp8(type) ? 16 : 8;
    expect_right({{1, unit, unit}, layout, type});
    expect_right({{333, 384 + unit, 1152 + unit}, layout, type});
    expect_right(
        {.shape = {333, 384 + unit, 128 + unit}, .layout = layout, .type = type, .gap = unit});
    expect_right({{51'000, 2 * unit, 128 + unit}, layout, type});
    if (!is_fp8(type)) return;
    for (const ProductShape shape :
         {ProductShape{13'001, 416, 272}, {1, 224, 512}, {19'000, 160, 400}}) {
      expect_right({shape, layout, type});
    }
  }
};

TEST_F(HopperGemm, Bf16Forward) { expect_right_at_awkward_sizes(nt, bf16); }
TEST_F(HopperGemm, Bf16Backward) { expect_right_at_awkward_sizes(nn, bf16); }
TEST_F(HopperGemm, Fp8Forward) { expect_right_at_awkward_sizes(nt, e4m3); }
TEST_F(HopperGemm, Fp8Backward) { expect_right_at_awkward_sizes(nt, e5m2); }

TEST_F(HopperGemm, WideProductsGoBandByBand) { expect_right({.shape = {260, 2312, 2048}}); }

TEST_F(HopperGemm, ReluSquaredKeepsANanThroughItsCast) {
  for (const DType type : {bf16, e4m3}) {
    SCOPED_TRACE(name_of(type));
    const Generated relu(*gpu, {.shape = {2, 256, 64}, .type = type}, relu_squared_in_fp8);
    ASSERT_NE(relu.body().find(Sink::Kind::cast), nullptr);
    fill({relu.gemm.a.data, type, 1, 1}, 0xFF);
    relu.run();
    const Matrix out = download(relu.gemm.out);
    EXPECT_TRUE(std::isnan(out[0][0]));
    EXPECT_FALSE(std::isnan(out[1][0]));
    EXPECT_TRUE(std::isnan(download(relu.cast_scale).amax));
  }
}

class HopperNorm : public OnHopper, public ::testing::WithParamInterface<DType> {
 protected:
  static GemmCase case_of(const ProductShape& shape) {
    return {.shape = shape, .type = GetParam(), .residual = true};
  }
};

// A row in one tile; in the most tiles; and in five, with a second tile for some consumers.
TEST_P(HopperNorm, IsRightAndRepeatsEveryBit) {
  for (const ProductShape shape : {ProductShape{16, 16, 16}, {333, 1024, 528}, {7'440, 528, 48}}) {
    SCOPED_TRACE(describe(case_of(shape)));
    const Generated matmul(*gpu, case_of(shape), norm);
    ASSERT_EQ(matmul.body().reduced_group(), shape.n);
    matmul.run();
    expect_close(matmul.gemm, normalised(truth_of(matmul.gemm), kEpsilon));
    const std::vector<uint8_t> first = bytes_of(matmul.gemm.out);
    for (int repeat = 0; repeat < 3; ++repeat) {
      fill(matmul.gemm.out, 0xFF);
      matmul.run();
      EXPECT_TRUE(bytes_of(matmul.gemm.out) == first);
    }
  }
}

// Sums left in the workspace by one launch must not satisfy the next.
TEST_P(HopperNorm, ForgetsItsSumsInAReplayedGraph) {
  const Generated matmul(*gpu, case_of({2000, 512, 64}), norm);
  ASSERT_EQ(matmul.body().reduced_group(), 512);
  for (const uint8_t byte : {0x00, 0x40, 0x3F}) {  // residuals of 0, about 3 and about 0.75
    fill(matmul.gemm.residual, byte);
    matmul.run();
    expect_close(matmul.gemm, normalised(truth_of(matmul.gemm), kEpsilon));
  }
}

// Each launch finds SMs held by the other stream's, as it would by NCCL's kernels, and so starts
// with only some of a row's tiles running.
TEST_P(HopperNorm, GivesTheSameBitsOnASharedGpu) {
  const std::unique_ptr<Device> second_stream = open_device("cuda");
  const GemmCase spec = case_of({32'768, 512, 2048});
  const Generated matmuls[] = {{*gpu, spec, norm}, {*second_stream, spec, norm}};
  ASSERT_EQ(matmuls[0].body().reduced_group(), 512);
  matmuls[0].run();
  const std::vector<uint8_t> alone = bytes_of(matmuls[0].gemm.out);
  matmuls[1].run();
  EXPECT_TRUE(bytes_of(matmuls[1].gemm.out) == alone);
  for (const Generated& matmul : matmuls) fill(matmul.gemm.out, 0xFF);
  for (int launch = 0; launch < 20; ++launch) matmuls[launch % 2].run();
  for (const Generated& matmul : matmuls) EXPECT_TRUE(bytes_of(matmul.gemm.out) == alone);
}

INSTANTIATE_TEST_SUITE_P(Types, HopperNorm, ::testing::Values(bf16, e4m3),
                         [](const auto& test) { return name_of(test.param); });

}  // namespace
}  // namespace stoker::kernels
