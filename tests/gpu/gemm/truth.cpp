#include "gpu/gemm/truth.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <thread>

namespace stoker::kernels {
namespace {

// A container may see many more cores than it is allowed, and idle threads spin.
unsigned thread_count() { return std::clamp(std::thread::hardware_concurrency(), 1U, 8U); }

// Separate sums let the additions overlap.
double dot(const double* a, const double* b, int64_t count) {
  constexpr int kSums = 8;
  double sums[kSums] = {}, total = 0;
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
#pragma GCC unroll 8
    for (int j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < count; ++i) total += a[i] * b[i];
  for (const double sum : sums) total += sum;
  return total;
}

Matrix product(const Gemm& gemm) {
  using enum MatmulLayout;
  Matrix a = download(gemm.a, gemm.a_scale), b = download(gemm.b, gemm.b_scale);
  if (gemm.layout == tn || gemm.layout == tt) a = transposed(a);
  if (gemm.layout == tn || gemm.layout == nn) b = transposed(b);
  Matrix result(a.rows, b.rows);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t col = 0; col < b.rows; ++col) result[row][col] = dot(a[row], b[col], a.cols);
  }
  return result;
}

template <typename Formula>
Matrix tabulate(int64_t rows, int64_t cols, Formula formula) {
  Matrix result(rows, cols);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) result[row][col] = formula(row, col);
  }
  return result;
}

double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double silu(double x) { return x / (1 + std::exp(-x)); }

// Numerical, so that it shares no algebra with the kernels.
double slope(const auto& function, double x) {
  constexpr double kStep = 1e-5;
  return (function(x + kStep) - function(x - kStep)) / (2 * kStep);
}

Matrix activated(const Matrix& x, ActivationKind kind) {
  const int64_t width = kind == ActivationKind::swiglu ? x.cols / 2 : x.cols;
  return tabulate(x.rows, width, [&](int64_t row, int64_t col) {
    const double value = x[row][col];
    if (kind == ActivationKind::swiglu) return silu(value) * x[row][width + col];
    return kind == ActivationKind::gelu ? gelu(value) : value > 0 ? value * value : 0;
  });
}

Matrix times_derivative(const Matrix& x, const Matrix& saved, ActivationKind kind) {
  return tabulate(x.rows, saved.cols, [&](int64_t row, int64_t col) {
    const double* in = saved[row];
    if (kind == ActivationKind::relu_squared) return x[row][col] * 2 * std::sqrt(in[col]);
    if (kind == ActivationKind::gelu) return x[row][col] * slope(gelu, in[col]);
    return col < x.cols ? x[row][col] * slope(silu, in[col]) * in[x.cols + col]
                        : x[row][col - x.cols] * silu(in[col - x.cols]);
  });
}

void rotate(const Gemm& gemm, GemmTruth& truth) {
  const Matrix table = download(gemm.rotary_table);
  const int64_t size = gemm.heads.head_size, half = size / 2;
  truth.head_rstd = Matrix(truth.out.rows, gemm.heads.heads + gemm.heads.kv_heads);
  for (int64_t row = 0; row < truth.out.rows; ++row) {
    const double* angles = table[row % gemm.heads.length];
    for (int64_t head = 0; head < truth.head_rstd.cols; ++head) {
      double* x = truth.out[row] + head * size;
      double squares = 0;
      for (int64_t j = 0; j < half; ++j) {
        const double a = x[j], b = x[half + j];
        x[j] = a * angles[j] - b * angles[half + j];
        x[half + j] = b * angles[j] + a * angles[half + j];
        squares += x[j] * x[j] + x[half + j] * x[half + j];
      }
      if (!gemm.head_rstd) continue;
      const double rstd = 1 / std::sqrt(squares / size + gemm.head_norm_epsilon);
      truth.head_rstd[row][head] = rstd;
      for (int64_t j = 0; j < size; ++j) x[j] *= rstd;
    }
  }
}

// An addend of one row is added to every row, and a narrow one to the first columns.
void add(Matrix& sum, const Tensor& addend) {
  const Matrix values = download(addend);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < sum.rows; ++row) {
    const double* from = values[row % values.rows];
    for (int64_t col = 0; col < values.cols; ++col) sum[row][col] += from[col];
  }
}

Matrix weighted_sum(double a_scale, const Matrix& a, double b_scale, const Matrix& b) {
  return tabulate(a.rows, a.cols, [&](int64_t row, int64_t col) {
    return a_scale * a[row][col] + b_scale * b[row][col];
  });
}

Matrix scale_rows(const Matrix& x, const Matrix& scales) {
  return tabulate(x.rows, x.cols,
                  [&](int64_t row, int64_t col) { return x[row][col] * scales[row][0]; });
}

void normalise(const Gemm& gemm, GemmTruth& truth) {
  const RowMix& mix = gemm.mix;
  truth.x = std::move(truth.out);
  if (mix.a_scale) {
    truth.mix_a = std::move(truth.x);
    truth.x =
        weighted_sum(download(mix.a_scale), truth.mix_a, download(mix.b_scale), download(mix.b));
  }
  const Matrix& x = truth.x;
  truth.rstd = tabulate(x.rows, 1, [&](int64_t row, int64_t) {
    return 1 / std::sqrt(dot(x[row], x[row], x.cols) / x.cols + gemm.norm.epsilon);
  });
  truth.out = scale_rows(x, truth.rstd);
}

void norm_gradient(const Gemm& gemm, GemmTruth& truth) {
  Matrix& d = truth.out;
  const Matrix rstd = download(gemm.norm.rstd);
  Matrix n = download(gemm.norm.x);
  if (!gemm.norm.x_is_normalized) n = scale_rows(n, rstd);
  const Matrix means = tabulate(
      n.rows, 1, [&](int64_t row, int64_t) { return dot(d[row], n[row], n.cols) / n.cols; });
  d = scale_rows(weighted_sum(1, d, -1, scale_rows(n, means)), rstd);
  add(d, gemm.norm.d_x_so_far);

  const RowMix& mix = gemm.mix;
  if (!mix.a_scale) return;
  truth.d_a_scale = download(mix.d_a_scale) + dot(d[0], download(mix.a)[0], mix.a.size());
  truth.d_b_scale = download(mix.d_b_scale) + dot(d[0], download(mix.b)[0], mix.b.size());
  truth.d_b = weighted_sum(download(mix.b_scale), d, 0, d);
  if (mix.d_b_so_far) add(truth.d_b, mix.d_b_so_far);
  d = weighted_sum(download(mix.a_scale), d, 0, d);
}

void turn_into_odds(const SoftmaxOdds& odds, GemmTruth& truth) {
  const Matrix target_scores = download(odds.target_scores);
  const auto score = [&](double x) {
    return odds.cap > 0 ? odds.cap * std::tanh(x / odds.cap) : x;
  };
  truth.odds_sums = Matrix(odds.sums.rows, odds.sums.cols);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < truth.out.rows; ++row) {
    for (int64_t col = 0; col < truth.out.cols; ++col) {
      double& x = truth.out[row][col];
      const double power = score(x) - target_scores[row][0] - kOddsShift;
      const double value =
          col < odds.vocab ? std::exp(std::min<double>(power, kLargestLogOdds)) : 0;
      truth.odds_sums[col / kOddsPerSum][row] += value;
      x = value * slope(score, x);
    }
  }
}

}  // namespace

Matrix::Matrix(int64_t rows, int64_t cols) : rows(rows), cols(cols), values(rows * cols) {}

double Matrix::largest_magnitude() const {
  double largest = 0;
#pragma omp parallel for num_threads(thread_count()) reduction(max : largest)
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

double Matrix::root_mean_square() const {
  return std::sqrt(dot(values.data(), values.data(), std::ssize(values)) / values.size());
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.cols, matrix.rows);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < result.rows; ++row) {
    for (int64_t col = 0; col < result.cols; ++col) result[row][col] = matrix[col][row];
  }
  return result;
}

double download(const float* scalar) {
  return download(Tensor{const_cast<float*>(scalar), DType::f32, 1, 1}).values[0];
}

Fp8Scale download(const Fp8Scale* scale) {
  Fp8Scale host{1, 0};
  if (scale)
    check(cudaMemcpy(&host, scale, sizeof host, cudaMemcpyDeviceToHost), "reading a scale");
  return host;
}

Matrix download(const Tensor& tensor, const Fp8Scale* scale) {
  std::vector<uint8_t> bytes(tensor.bytes());
  check(cudaMemcpy(bytes.data(), tensor.data, bytes.size(), cudaMemcpyDeviceToHost), "downloading");
  const double factor = download(scale).scale;
  const Tensor host{bytes.data()};
  std::array<double, 256> fp8_values{};
  for (int bits = 0; is_fp8(tensor.dtype) && bits < 256; ++bits) {
    fp8_values[bits] = factor * fp8_to_float(bits, tensor.dtype);
  }
  return tabulate(tensor.rows, tensor.cols, [&](int64_t row, int64_t col) -> double {
    const int64_t i = row * tensor.cols + col;
    if (is_fp8(tensor.dtype)) return fp8_values[bytes[i]];
    return tensor.dtype == DType::bf16 ? bf16_to_float(host.as<uint16_t>()[i])
                                       : host.as<float>()[i];
  });
}

GemmTruth gemm_truth(const Gemm& gemm) {
  GemmTruth truth{.out = product(gemm)};
  if (gemm.bias) add(truth.out, gemm.bias);
  if (gemm.preactivation) truth.preactivation = truth.out;
  if (gemm.saved) {
    truth.out =
        times_derivative(truth.out, download(gemm.saved, gemm.saved_scale), gemm.activation);
  } else if (gemm.activation != ActivationKind::none) {
    truth.out = activated(truth.out, gemm.activation);
  }
  if (gemm.rotary_table) rotate(gemm, truth);
  if (gemm.residual) add(truth.out, gemm.residual);
  if (gemm.norm.rstd) (gemm.norm.backward ? norm_gradient : normalise)(gemm, truth);
  if (gemm.odds.sums) turn_into_odds(gemm.odds, truth);
  if (gemm.accumulate) add(truth.out, gemm.out);
  if (gemm.column_sums) {
    truth.column_sums = download(gemm.column_sums);
    for (int64_t row = 0; row < truth.out.rows; ++row) {
      for (int64_t col = 0; col < truth.out.cols; ++col) {
        truth.column_sums[0][col] += truth.out[row][col];
      }
    }
  }
  return truth;
}

void add_value_embedding(const GatedLookUp& embedding, const Matrix& rounded, Matrix& out) {
  std::vector<int32_t> tokens(out.rows);
  check(cudaMemcpy(tokens.data(), embedding.tokens.data, embedding.tokens.bytes(),
                   cudaMemcpyDeviceToHost),
        "downloading");
  const Matrix table = download(embedding.table), gate = download(embedding.gate);
  const int64_t first = out.cols - table.cols, head_size = table.cols / gate.cols;
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < table.cols; ++col) {
      out[row][first + col] =
          rounded[row][first + col] + gate[row][col / head_size] * table[tokens[row]][col];
    }
  }
}

Matrix head_dots_truth(const Gemm& gemm) {
  const Matrix out = download(gemm.out), with = download(gemm.head_dots.with);
  const int64_t heads = gemm.head_dots.dots.rows, size = out.cols / heads;
  return tabulate(heads, out.rows, [&](int64_t head, int64_t row) {
    return dot(out[row] + head * size, with[row] + head * size, size);
  });
}

std::string find_faults(const Matrix& got, const Matrix& truth, double relative, double absolute) {
  if (got.rows != truth.rows || got.cols != truth.cols) return "the shapes differ";
  const int64_t size = std::ssize(truth.values);
  const auto is_right = [&](int64_t i) {
    const double want = truth.values[i];
    return std::abs(got.values[i] - want) <= relative * std::abs(want) + absolute;
  };
  int64_t faults = 0;
#pragma omp parallel for num_threads(thread_count()) reduction(+ : faults)
  for (int64_t i = 0; i < size; ++i) faults += is_right(i) ? 0 : 1;
  if (faults == 0) return "";

  constexpr int64_t kShown = 6;
  std::string text = fmt::format("{} of {} values are wrong:", faults, size);
  for (int64_t i = 0, shown = 0; shown < std::min(faults, kShown); ++i) {
    if (is_right(i)) continue;
    ++shown;
    text += fmt::format(" row {}, column {} is {:.5g}, not {:.5g};", i / truth.cols, i % truth.cols,
                        got.values[i], truth.values[i]);
  }
  return text;
}

}  // namespace stoker::kernels
