#pragma once

#include <string>
#include <vector>

#include "kernels/gemm.h"

namespace stoker::kernels {

struct Matrix {
  int64_t rows = 0, cols = 0;
  std::vector<double> values;

  Matrix() = default;
  Matrix(int64_t rows, int64_t cols);

  double* operator[](int64_t row) { return values.data() + row * cols; }
  const double* operator[](int64_t row) const { return values.data() + row * cols; }
  double largest_magnitude() const;
  double root_mean_square() const;
};

Matrix transposed(const Matrix& matrix);

double download(const float* scalar);
Fp8Scale download(const Fp8Scale* scale);
Matrix download(const Tensor& tensor, const Fp8Scale* scale = nullptr);

// What gemm.h says the outputs should be, in float64. Take it before the kernel runs.
struct GemmTruth {
  Matrix out, preactivation, head_rstd, odds_sums, column_sums;
  Matrix rstd, x, mix_a, d_b;
  double d_a_scale = 0, d_b_scale = 0;
};
GemmTruth gemm_truth(const Gemm& gemm);

// The value heads are rounded before their embedding is added. A second computation would round a
// few the other way, so this replaces those in `out` starting from `rounded`, the result without
// it.
void add_value_embedding(const GatedLookUp& embedding, const Matrix& rounded, Matrix& out);

// Likewise these start from the kernel's own rounded result.
Matrix head_dots_truth(const Gemm& gemm);

// Says where `got` is further from the truth than `relative` times that value plus `absolute`.
// Empty if nowhere.
std::string find_faults(const Matrix& got, const Matrix& truth, double relative, double absolute);

}  // namespace stoker::kernels
