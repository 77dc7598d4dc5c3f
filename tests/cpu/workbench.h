#pragma once

#include <functional>
#include <vector>

#include "backend/device.h"
#include "core/random.h"
#include "ir/expr.h"

namespace stoker::testing {

// A float64 matrix: what truths are computed in.
struct Table {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values = std::vector<double>(rows * cols);

  double& operator()(int64_t r, int64_t c) { return values[r * cols + c]; }
  double operator()(int64_t r, int64_t c) const { return values[r * cols + c]; }
};

Table tabulate(int64_t rows, int64_t cols, const std::function<double(int64_t, int64_t)>& element);
Table operator+(const Table& a, const Table& b);
Table operator*(double factor, const Table& a);
double dot(const Table& a, const Table& b);

// |got - truth| / |truth|, by the Frobenius norm; infinite when `got` holds a NaN.
double relative_error(const Table& got, const Table& truth);

// What rounding to f32 accounts for in one kernel.
inline constexpr double kRounding = 3e-6;

// Operands in host memory, and the CPU device to run ops on them. Whatever has not been written
// holds NaN.
class Workbench {
 public:
  Workbench();

  Value blank(int64_t rows, int64_t cols, DType dtype = DType::f32);
  Value put(const Table& table);
  Value zeros(int64_t rows, int64_t cols) { return put({rows, cols}); }
  Value random(int64_t rows, int64_t cols, double deviation = 1);
  Value integers(const std::vector<int32_t>& values);
  Table random_table(int64_t rows, int64_t cols);
  std::vector<int32_t> random_tokens(int64_t count, int64_t vocab);

  void write(Value value, const Table& table);
  Table operator[](Value value) const;  // FP8 values are not scaled
  void* address(Value value) const { return bindings_(value).data; }
  void bind(Region region, void* memory) {
    bindings_.regions.at(static_cast<size_t>(region)) = static_cast<std::byte*>(memory);
  }

  void run(KernelOp op);
  void run(const Graph& graph);
  // Compiles and runs a formula of `inputs`. Those with as many rows as the first have one for each
  // token, and its sequences have `length` of them.
  using Formula = std::function<ir::Expr(const std::vector<ir::Expr>&)>;
  Value compute(const std::vector<Value>& inputs, const Formula& formula, int64_t length = 1);
  const Target& target() const { return device_->select_kernels({}); }

  // How far `gradient` is from that of dot(d_out, truth()) with respect to `input`, relative to its
  // norm. The truth reads `input`, which is moved along a few random directions.
  double gradient_error(Value gradient, Table& input, Value d_out,
                        const std::function<Table()>& truth);

 private:
  std::unique_ptr<Device> device_;
  Allocation master_;
  Bindings bindings_;
  int64_t used_bytes_ = 0;
  Random random_{1};
};

}  // namespace stoker::testing
