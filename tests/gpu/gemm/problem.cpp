#include "gpu/gemm/problem.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace stoker::kernels {
namespace {

// A large tensor repeats its draws. Their number is prime, so no two rows or tiles are alike.
constexpr int64_t kMostDraws = 262'139;
constexpr float kScaleOfA = 0.125F;
constexpr float kScaleOfB = 0.03125F;
constexpr float kWeightDeviation = 0.0625F;  // keeps products near a bias or a residual

uint32_t encode(float value, DType type) {
  if (is_fp8(type)) return float_to_fp8(value, type);
  return type == DType::bf16 ? float_to_bf16(value) : std::bit_cast<uint32_t>(value);
}

}  // namespace

std::string describe(const GemmCase& spec) {
  return fmt::format("m {}, n {}, k {}, {} {}, gap {}{}{}{}", spec.shape.m, spec.shape.n,
                     spec.shape.k, name_of(spec.type),
                     std::array{"nt", "nn", "tn", "tt"}.at(static_cast<size_t>(spec.layout)),
                     spec.gap, spec.bias ? ", bias" : "", spec.residual ? ", residual" : "",
                     spec.accumulate ? ", accumulate" : "");
}

Problem::Problem(const GemmCase& spec) {
  const auto [m, n, k] = spec.shape;
  const bool fp8 = is_fp8(spec.type);
  const bool a_by_k = transposes_a(spec.layout), b_by_k = !transposes_b(spec.layout);
  gemm.layout = spec.layout;
  gemm.a = random(spec.type, a_by_k ? k : m, a_by_k ? m : k, spec.gap, fp8 ? 1 / kScaleOfA : 1);
  gemm.b = random(fp8 ? DType::e4m3 : spec.type, b_by_k ? k : n, b_by_k ? n : k, 2 * spec.gap,
                  kWeightDeviation / (fp8 ? kScaleOfB : 1));
  if (fp8) {
    gemm.a_scale = add_scale(kScaleOfA);
    gemm.b_scale = add_scale(kScaleOfB);
  }
  if (spec.bias) gemm.bias = random(DType::bf16, 1, n, 0);
  if (spec.residual) gemm.residual = random(spec.out, m, n, 3 * spec.gap);
  gemm.out = spec.accumulate ? random(spec.out, m, n, 3 * spec.gap)
                             : poisoned(spec.out, m, n, 3 * spec.gap);
  gemm.accumulate = spec.accumulate;
  gemm.workspace = poisoned(DType::byte, 1, kGemmWorkspaceBytes);
  check(cudaDeviceSynchronize(), "making a matmul's operands");
}

Fp8Scale* Problem::add_scale(float value) {
  const Fp8Scale start{value, 0};
  auto* scale = poisoned(DType::f32, 1, 2).as<Fp8Scale>();
  check(cudaMemcpy(scale, &start, sizeof start, cudaMemcpyDefault), "setting a scale");
  return scale;
}

Tensor Problem::poisoned(DType type, int64_t rows, int64_t cols, int64_t gap) {
  const Tensor tensor{memory() + used_, type, rows, cols, gap > 0 ? cols + gap : 0};
  used_ += round_up(rows * tensor.pitch() * size_of(type), 256) + kGuardBytes;
  if (used_ > memory_.bytes()) fail_run("the test's matrices are too large for a Problem");
  return tensor;
}

Tensor Problem::random(DType type, int64_t rows, int64_t cols, int64_t gap, float deviation) {
  const Tensor tensor = poisoned(type, rows, cols, gap);
  std::vector<uint32_t> draws(std::min(tensor.size(), kMostDraws));
  for (uint32_t& draw : draws)
    draw = encode(deviation * static_cast<float>(random_.normal()), type);
  const int64_t size = size_of(type);
  std::vector<uint8_t> bytes(rows * tensor.pitch() * size, 0xFF);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      std::memcpy(&bytes[(row * tensor.pitch() + col) * size],
                  &draws[(row * cols + col) % kMostDraws], size);
    }
  }
  check(cudaMemcpy(tensor.data, bytes.data(), bytes.size(), cudaMemcpyDefault), "uploading");
  return tensor;
}

}  // namespace stoker::kernels
