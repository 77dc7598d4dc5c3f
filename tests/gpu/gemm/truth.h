#pragma once

#include <vector>

#include "kernels/gemm.h"

// A Problem's matmul in float64.
namespace stoker::kernels {

struct Matrix {
  int64_t rows, cols;
  std::vector<double> values;

  Matrix(int64_t rows, int64_t cols);

  double* operator[](int64_t row) { return values.data() + row * cols; }
  const double* operator[](int64_t row) const { return values.data() + row * cols; }
  double root_mean_square() const;
};

// With the gaps between its rows and the guard after them. It waits for every stream.
std::vector<uint8_t> bytes_of(const Tensor& tensor);

Matrix download(const Tensor& tensor, const Fp8Scale* scale = nullptr);
Fp8Scale download(const Fp8Scale* scale);

// What gemm.h says `out` should become. Take it before the kernel runs.
Matrix truth_of(const Gemm& gemm);

// Each row over its root mean square.
Matrix normalised(Matrix x, double epsilon);

// No element is further from the truth than `relative` times that value plus `absolute`, and
// nothing around the elements was written.
void expect_within(const Tensor& out, const Matrix& truth, double relative, double absolute);

// The same for gemm.out, within what its formats allow.
void expect_close(const Gemm& gemm, const Matrix& truth);

}  // namespace stoker::kernels
