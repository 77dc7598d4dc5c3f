#include "cpu/workbench.h"

#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_device.h"
#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker::testing {
namespace {

constexpr int64_t kRegionBytes = 32 * kMiB;
constexpr uint8_t kNanByte = 0xFF;

}  // namespace

Table tabulate(int64_t rows, int64_t cols, const std::function<double(int64_t, int64_t)>& element) {
  Table table{rows, cols};
  for (int64_t i = 0; i < rows * cols; ++i) table.values[i] = element(i / cols, i % cols);
  return table;
}

Table operator+(const Table& a, const Table& b) {
  if (a.values.size() != b.values.size()) fail_run("tables of different sizes");
  Table sum = a;
  for (size_t i = 0; i < b.values.size(); ++i) sum.values[i] += b.values[i];
  return sum;
}

Table operator*(double factor, const Table& a) {
  Table product = a;
  for (double& value : product.values) value *= factor;
  return product;
}

double dot(const Table& a, const Table& b) {
  double total = 0;
  for (size_t i = 0; i < a.values.size(); ++i) total += a.values[i] * b.values.at(i);
  return total;
}

double relative_error(const Table& got, const Table& truth) {
  const Table difference = got + -1 * truth;
  const double error = std::sqrt(dot(difference, difference) / (dot(truth, truth) + 1e-300));
  return std::isnan(error) ? INFINITY : error;
}

Workbench::Workbench() : device_(open_cpu_device()), master_(device_->allocate(kRegionBytes)) {
  bind(Region::master, master_.get());
}

Value Workbench::blank(int64_t rows, int64_t cols, DType dtype) {
  const Value value = in_region(Region::master, dtype, used_bytes_ / size_of(dtype), rows, cols);
  const int64_t bytes = round_up(value.bytes() + 1, 256);
  if ((used_bytes_ += bytes) > kRegionBytes) fail_run("the workbench is full");
  std::memset(address(value), kNanByte, bytes);
  return value;
}

Value Workbench::put(const Table& table) {
  const Value value = blank(table.rows, table.cols);
  write(value, table);
  return value;
}

Table Workbench::random_table(int64_t rows, int64_t cols) {
  return tabulate(rows, cols, [&](int64_t, int64_t) { return random_.normal(); });
}

Value Workbench::random(int64_t rows, int64_t cols, double deviation) {
  return put(deviation * random_table(rows, cols));
}

Value Workbench::integers(const std::vector<int32_t>& values) {
  const Value value = blank(std::ssize(values), 1, DType::i32);
  std::memcpy(address(value), values.data(), value.bytes());
  return value;
}

std::vector<int32_t> Workbench::random_tokens(int64_t count, int64_t vocab) {
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random_.below(vocab));
  return tokens;
}

void Workbench::write(Value value, const Table& table) {
  std::copy(table.values.begin(), table.values.end(), static_cast<float*>(address(value)));
}

Table Workbench::operator[](Value value) const {
  const Tensor tensor = bindings_(value);
  return tabulate(value.rows, value.cols, [&](int64_t r, int64_t c) -> double {
    const int64_t i = r * value.pitch() + c;
    if (is_fp8(value.dtype)) return fp8_to_float(tensor.as<uint8_t>()[i], value.dtype);
    if (value.dtype == DType::i32) return tensor.as<int32_t>()[i];
    return tensor.as<float>()[i];
  });
}

void Workbench::run(KernelOp op) {
  Graph graph(DType::f32);
  graph.append(std::move(op));
  run(graph);
}

void Workbench::run(const Graph& graph) {
  Bindings bindings = bindings_;
  bindings.plan = plan_memory(graph, target());
  const Allocation arena = device_->allocate(bindings.plan.arena_bytes);
  device_->fill(bindings.arena = arena.get(), kNanByte, bindings.plan.arena_bytes);
  device_->compile(graph, bindings)->run();
}

Value Workbench::compute(const std::vector<Value>& inputs, const Formula& formula, int64_t length) {
  ir::Graph graph;
  Frame frame{.tokens = inputs.front().rows, .length = length, .bound = inputs};
  std::vector<ir::Expr> operands;
  for (const Value& input : inputs) {
    operands.push_back(
        make(graph, {.op = ir::Op::input,
                     .shape = {input.rows == frame.tokens ? ir::kTokens : input.rows, input.cols},
                     .a = std::ssize(operands),
                     .is_int = input.dtype == DType::i32}));
  }
  const ir::Expr result = formula(operands);
  graph.roots = {result.id};
  frame.bound.push_back(
      blank(frame.tokens, result.cols(), result.node().is_int ? DType::i32 : DType::f32));
  bind(Region::constants, graph.tables.data());
  run(compile_forward(graph, frame, target()));
  return frame.bound.back();
}

double Workbench::gradient_error(Value gradient, Table& input, Value d_out,
                                 const std::function<Table()>& truth) {
  constexpr int kDirections = 2;
  constexpr double kStep = 1e-6;
  const Table got = (*this)[gradient];
  const Table weights = (*this)[d_out];
  const Table start = input;
  double squares = 0;
  for (int i = 0; i < kDirections; ++i) {
    const Table direction = random_table(input.rows, input.cols);
    input = start + kStep * direction;
    const double above = dot(weights, truth());
    input = start + -kStep * direction;
    squares += std::pow((above - dot(weights, truth())) / (2 * kStep) - dot(got, direction), 2);
  }
  input = start;
  return std::sqrt(squares / kDirections / dot(got, got));
}

}  // namespace stoker::testing
