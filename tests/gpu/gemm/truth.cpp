#include "gpu/gemm/truth.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>

#include "gpu/gemm/problem.h"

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

template <typename Formula>
Matrix tabulate(int64_t rows, int64_t cols, Formula formula) {
  Matrix result(rows, cols);
#pragma omp parallel for num_threads(thread_count())
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) result[row][col] = formula(row, col);
  }
  return result;
}

Matrix transposed(const Matrix& matrix) {
  return tabulate(matrix.cols, matrix.rows,
                  [&](int64_t row, int64_t col) { return matrix[col][row]; });
}

// An addend of one row is added to every row.
Matrix plus(const Matrix& sum, const Tensor& addend) {
  const Matrix values = download(addend);
  return tabulate(sum.rows, sum.cols, [&](int64_t row, int64_t col) {
    return sum[row][col] + values[row % values.rows][col];
  });
}

std::string find_faults(const Matrix& got, const Matrix& truth, double relative, double absolute) {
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

}  // namespace

Matrix::Matrix(int64_t rows, int64_t cols) : rows(rows), cols(cols), values(rows * cols) {}

double Matrix::root_mean_square() const {
  return std::sqrt(dot(values.data(), values.data(), std::ssize(values)) / values.size());
}

Fp8Scale download(const Fp8Scale* scale) {
  Fp8Scale host{1, 0};
  if (scale)
    check(cudaMemcpy(&host, scale, sizeof host, cudaMemcpyDeviceToHost), "reading a scale");
  return host;
}

std::vector<uint8_t> bytes_of(const Tensor& tensor) {
  std::vector<uint8_t> bytes(tensor.rows * tensor.pitch() * size_of(tensor.dtype) +
                             Problem::kGuardBytes);
  check(cudaDeviceSynchronize(), "running a matmul");
  check(cudaMemcpy(bytes.data(), tensor.data, bytes.size(), cudaMemcpyDefault), "downloading");
  return bytes;
}

Matrix download(const Tensor& tensor, const Fp8Scale* scale) {
  std::vector<uint8_t> bytes = bytes_of(tensor);
  const double factor = download(scale).scale;
  const Tensor host{bytes.data()};
  std::array<double, 256> fp8_values{};
  for (int bits = 0; is_fp8(tensor.dtype) && bits < 256; ++bits) {
    fp8_values[bits] = factor * fp8_to_float(bits, tensor.dtype);
  }
  return tabulate(tensor.rows, tensor.cols, [&](int64_t row, int64_t col) -> double {
    const int64_t i = row * tensor.pitch() + col;
    if (is_fp8(tensor.dtype)) return fp8_values[bytes[i]];
    return tensor.dtype == DType::bf16 ? bf16_to_float(host.as<uint16_t>()[i])
                                       : host.as<float>()[i];
  });
}

Matrix truth_of(const Gemm& gemm) {
  Matrix a = download(gemm.a, gemm.a_scale), b = download(gemm.b, gemm.b_scale);
  if (transposes_a(gemm.layout)) a = transposed(a);
  if (!transposes_b(gemm.layout)) b = transposed(b);
  Matrix sum = tabulate(a.rows, b.rows,
                        [&](int64_t row, int64_t col) { return dot(a[row], b[col], a.cols); });
  if (gemm.bias) sum = plus(sum, gemm.bias);
  if (gemm.residual) sum = plus(sum, gemm.residual);
  return gemm.accumulate ? plus(sum, gemm.out) : sum;
}

Matrix normalised(Matrix x, double epsilon) {
  for (int64_t row = 0; row < x.rows; ++row) {
    const double rms = std::sqrt(dot(x[row], x[row], x.cols) / x.cols + epsilon);
    for (int64_t col = 0; col < x.cols; ++col) x[row][col] /= rms;
  }
  return x;
}

void expect_within(const Tensor& out, const Matrix& truth, double relative, double absolute) {
  EXPECT_EQ(find_faults(download(out), truth, relative, absolute), "");
  std::vector<uint8_t> bytes = bytes_of(out);
  const int64_t size = size_of(out.dtype);
  for (int64_t row = 0; row < out.rows; ++row) {
    std::fill_n(&bytes[row * out.pitch() * size], out.cols * size, 0xFF);
  }
  EXPECT_EQ(std::ranges::count(bytes, 0xFF), std::ssize(bytes)) << "the result was overrun";
}

void expect_close(const Gemm& gemm, const Matrix& truth) {
  // Half a unit in the last place.
  const double rounding = gemm.out.dtype == DType::bf16 ? 0x1p-8 : 0x1p-23;
  // Relative to a typical result: FP8's short accumulator, or fp32 sums.
  const double noise = is_fp8(gemm.a.dtype) ? 0x1p-6 : 0x1p-13;
  expect_within(gemm.out, truth, rounding, noise * truth.root_mean_square());
}

}  // namespace stoker::kernels
