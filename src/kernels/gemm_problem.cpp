#include "kernels/gemm_problem.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "core/arithmetic.h"
#include "core/random.h"

namespace stoker::kernels {
namespace {

// Tensors repeat a pool of draws. Its size is prime, so no two rows or tiles are alike.
constexpr int64_t kPoolValues = 262'139;
constexpr float kFp8Scale = 0.125F;
constexpr float kWeightDeviation = 0.0625F;  // keeps products near 1, where activations bend

uint32_t encode(float value, DType type) {
  if (is_fp8(type)) return float_to_fp8(value / kFp8Scale, type);
  return type == DType::bf16 ? float_to_bf16(value) : std::bit_cast<uint32_t>(value);
}

std::vector<float> rotary_table(const HeadLayout& heads) {
  const int64_t half = heads.head_size / 2;
  std::vector<float> table(heads.length * heads.head_size);
  for (int64_t i = 0; i < heads.length * half; ++i) {
    const int64_t position = i / half;
    const double angle =
        -static_cast<double>(position) * std::pow(1e4, -static_cast<double>(i % half) / half);
    table[i + position * half] = static_cast<float>(std::cos(angle));
    table[i + (position + 1) * half] = static_cast<float>(std::sin(angle));
  }
  return table;
}

}  // namespace

std::string GemmCase::epilogue() const {
  constexpr const char* kActivations[] = {"", "relu2", "gelu", "swiglu"};
  std::string text;
  const auto add = [&](bool present, const std::string& stage) {
    if (present) text += (text.empty() ? "" : " + ") + stage;
  };
  add(bias, "bias");
  add(activation != ActivationKind::none,
      kActivations[static_cast<int>(activation)] + std::string(derivative ? "'" : ""));
  add(heads.head_size > 0, "rotary");
  add(head_norm, "qk-norm");
  add(value_embedding, "value embedding");
  add(residual, "residual");
  add(mix, derivative ? "mix'" : "mix");
  add(norm, derivative ? "norm'" : "norm");
  add(odds_vocab > 0, "softmax odds");
  add(column_sums, "column sums");
  add(dotted_head_size > 0, "head dots");
  add(is_fp8(out), name_of(out));
  add(accumulate, "accumulate");
  return text.empty() ? "none" : text;
}

GemmProblem::GemmProblem(const GemmCase& spec) {
  using enum MatmulLayout;
  const auto [m, n, k] = spec.shape;
  const DType b_type = is_fp8(spec.type) ? DType::e4m3 : spec.type;
  gemm_.layout = spec.layout;
  gemm_.has_tiny_terms = spec.has_tiny_terms;
  gemm_.a = random(spec.type, m, k);
  gemm_.b = random(b_type, n, k, Draw::weight);
  if (spec.layout == tn || spec.layout == tt) std::swap(gemm_.a.rows, gemm_.a.cols);
  if (spec.layout == tn || spec.layout == nn) std::swap(gemm_.b.rows, gemm_.b.cols);
  if (is_fp8(spec.type)) {
    gemm_.a_scale = scale(kFp8Scale);
    gemm_.b_scale = scale(kFp8Scale);
  }
  if (spec.bias) gemm_.bias = random(DType::f32, 1, n);
  add_activation(spec);
  if (spec.heads.head_size > 0) {
    gemm_.heads = spec.heads;
    gemm_.rotary_table = {buffers_.emplace_back(rotary_table(spec.heads)).data(), DType::f32,
                          spec.heads.length, spec.heads.head_size};
  }
  if (spec.head_norm) {
    gemm_.head_rstd = allocate(DType::f32, m, spec.heads.heads + spec.heads.kv_heads);
    gemm_.head_norm_epsilon = 0.01F;
  }
  if (spec.value_embedding) add_value_embedding(spec);
  if (spec.residual) {
    gemm_.residual =
        random(DType::bf16, m, spec.norm && spec.derivative ? std::min<int64_t>(n, 32) : n);
  }
  if (spec.odds_vocab > 0) {
    gemm_.odds = {random(DType::f32, m, 1), allocate(DType::f32, ceil_div(n, kOddsPerSum), m),
                  spec.odds_vocab, spec.odds_cap};
  }
  add_outputs(spec);
  if (spec.norm) add_norm(spec);
}

void GemmProblem::add_value_embedding(const GemmCase& spec) {
  constexpr int64_t kVocabulary = 1009;
  const int64_t m = spec.shape.m;
  Random generator(0, "tokens");
  std::vector<int32_t> tokens(m);
  for (int32_t& token : tokens) token = static_cast<int32_t>(generator.below(kVocabulary));
  gemm_.value_embedding = {.tokens = {buffers_.emplace_back(tokens).data(), DType::i32, m, 1},
                           .table = random(DType::bf16, kVocabulary, spec.heads.kv_width()),
                           .gate = random(DType::f32, m, spec.heads.kv_heads, Draw::positive)};
}

// As in training: in bf16 only the norm's result is kept, and in FP8 its input is.
void GemmProblem::add_norm(const GemmCase& spec) {
  const int64_t m = spec.shape.m, n = spec.shape.n;
  const auto matrix = [&](bool is_read) {
    return is_read ? random(DType::bf16, m, n) : allocate(DType::bf16, m, n);
  };
  const auto scalar = [&] { return random(DType::f32, 1, 1, Draw::positive).as<float>(); };
  const bool fp8 = is_fp8(spec.out);
  if (fp8) gemm_.fp8.transposed = allocate(spec.out, n, m);
  if (spec.mix) {
    gemm_.mix = {
        .a_scale = scalar(), .b_scale = scalar(), .a = matrix(spec.derivative), .b = matrix(true)};
  }
  if (!spec.derivative) {
    gemm_.norm = {.rstd = allocate(DType::f32, m, 1), .epsilon = 0.01F, .x = matrix(false)};
    return;
  }
  gemm_.norm = {.backward = true,
                .rstd = random(DType::f32, m, 1, Draw::positive),
                .x = matrix(true),
                .x_is_normalized = !fp8,
                .d_x_so_far = matrix(true)};
  if (fp8) gemm_.out = matrix(false);
  if (!spec.mix) return;
  gemm_.mix.d_b_so_far = matrix(true);
  gemm_.mix.d_b = matrix(false);
  gemm_.mix.d_a_scale = scalar();
  gemm_.mix.d_b_scale = scalar();
}

void GemmProblem::add_activation(const GemmCase& spec) {
  const auto [m, n, k] = spec.shape;
  gemm_.activation = spec.activation;
  if (spec.activation == ActivationKind::none) return;
  if (spec.activation == ActivationKind::relu_squared) {
    if (!spec.derivative) return;
    gemm_.saved = random(is_fp8(spec.type) ? DType::e4m3 : DType::bf16, m, n, Draw::relu_squared);
    if (is_fp8(spec.type)) gemm_.saved_scale = scale(kFp8Scale);
  } else if (spec.derivative) {
    gemm_.saved = random(DType::bf16, m, spec.activation == ActivationKind::swiglu ? 2 * n : n);
  } else {
    gemm_.preactivation = allocate(DType::bf16, m, n);
  }
}

void GemmProblem::add_outputs(const GemmCase& spec) {
  const auto [m, n, k] = spec.shape;
  int64_t width = n;
  if (spec.activation == ActivationKind::swiglu) width = spec.derivative ? 2 * n : n / 2;
  if (is_fp8(spec.out)) {
    gemm_.fp8 = {.plain = allocate(spec.out, m, width), .scale = scale(0.7F)};
  } else {
    gemm_.out = spec.accumulate ? random(spec.out, m, width) : allocate(spec.out, m, width);
  }
  if (spec.column_sums) gemm_.column_sums = random(DType::f32, 1, width);
  if (spec.dotted_head_size > 0) {
    gemm_.head_dots = {random(DType::bf16, m, n),
                       allocate(DType::f32, n / spec.dotted_head_size, m)};
  }
  gemm_.accumulate = spec.accumulate;
  gemm_.deterministic = spec.deterministic;
  gemm_.workspace = allocate(DType::byte, 1, kGemmWorkspaceBytes);
}

Tensor GemmProblem::allocate(DType type, int64_t rows, int64_t cols) {
  buffers_.emplace_back(rows * cols * size_of(type) + kGuardBytes);
  return {buffers_.back().data(), type, rows, cols};
}

Tensor GemmProblem::random(DType type, int64_t rows, int64_t cols, Draw draw) {
  static std::map<std::pair<DType, Draw>, std::vector<char>> pools;
  const int64_t bytes = size_of(type);
  std::vector<char>& pool = pools[{type, draw}];
  if (pool.empty()) {
    Random generator(pools.size(), "matmul");
    pool.resize(kPoolValues * bytes);
    for (int64_t i = 0; i < kPoolValues; ++i) {
      float value = generator.normal();
      if (draw == Draw::weight) value *= kWeightDeviation;
      if (draw == Draw::relu_squared) value *= std::max(value, 0.0F);
      if (draw == Draw::positive) value = 0.5F + std::abs(value);
      const uint32_t bits = encode(value, type);
      std::memcpy(&pool[i * bytes], &bits, bytes);
    }
  }
  std::ranges::rotate(pool, pool.begin() + 7919 * bytes);  // so that tensors differ

  const Tensor tensor = allocate(type, rows, cols);
  int64_t filled = std::min<int64_t>(std::ssize(pool), tensor.bytes());
  check(cudaMemcpy(tensor.data, pool.data(), filled, cudaMemcpyHostToDevice), "copying to the GPU");
  for (; filled < tensor.bytes(); filled *= 2) {
    check(cudaMemcpy(tensor.as<char>() + filled, tensor.data,
                     std::min(filled, tensor.bytes() - filled), cudaMemcpyDeviceToDevice),
          "filling a test matrix");
  }
  return tensor;
}

Fp8Scale* GemmProblem::scale(float value) {
  return buffers_.emplace_back(std::vector<Fp8Scale>{{value, 0}}).as<Fp8Scale>();
}

}  // namespace stoker::kernels
