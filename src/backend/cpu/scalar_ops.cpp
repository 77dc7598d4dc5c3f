#include "backend/cpu/scalar_ops.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/vector_math.h"
#include "core/error.h"

namespace stoker::cpu {
namespace {

struct Block {
  const std::array<Rows, 3>& in;
  Rows out;
  int64_t rows, width;

  template <typename In, typename Function>
  void unary(const Function& function) const {
    for (int64_t r = 0; r < rows; ++r) {
      const In* x = in[0].row<In>(r);
      auto* y = out.row<decltype(function(In{}))>(r);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) y[i] = function(x[i]);
    }
  }

  template <typename In, typename Function>
  void binary(const Function& function) const {
    for (int64_t r = 0; r < rows; ++r) {
      const In *a = in[0].row<In>(r), *b = in[1].row<In>(r);
      auto* y = out.row<decltype(function(In{}, In{}))>(r);
      const In first = a[0], second = b[0];
      if (in[0].is_single && in[1].is_single) {
        std::fill_n(y, width, function(first, second));
      } else if (in[0].is_single) {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] = function(first, b[i]);
      } else if (in[1].is_single) {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] = function(a[i], second);
      } else {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] = function(a[i], b[i]);
      }
    }
  }

  template <typename T>
  void select() const {
    for (int64_t r = 0; r < rows; ++r) {
      const float* holds = in[0].row<float>(r);
      const T *a = in[1].row<T>(r), *b = in[2].row<T>(r);
      T* y = out.row<T>(r);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const T first = a[i], second = b[i];
        y[i] = holds[i] != 0 ? first : second;
      }
    }
  }

  template <typename Function>
  void reduce(int64_t group, const Function& function) const {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < width; ++i) {
        out.row<float>(r)[i] = function(in[0].row<float>(r) + i * group, group);
      }
    }
  }
};

void apply_to_ints(const Step& step, const Block& block) {
  using enum ir::Op;
  using Int = int64_t;
  using Bits = uint64_t;  // which wraps around
  switch (step.op) {
    case add:
      return block.binary<Bits>(std::plus<Bits>{});
    case sub:
      return block.binary<Bits>(std::minus<Bits>{});
    case mul:
      return block.binary<Bits>(std::multiplies<Bits>{});
    case max:
      return block.binary<Int>([](Int a, Int b) { return a < b ? b : a; });
    case min:
      return block.binary<Int>([](Int a, Int b) { return b < a ? b : a; });
    case less:
      return block.binary<Int>([](Int a, Int b) { return a < b ? 1.0F : 0.0F; });
    case equal:
      return block.binary<Int>([](Int a, Int b) { return a == b ? 1.0F : 0.0F; });
    case select:
      return block.select<Int>();
    case bit_xor:
      return block.binary<Bits>(std::bit_xor<Bits>{});
    case bit_and:
      return block.binary<Bits>(std::bit_and<Bits>{});
    case shift_right:
      return block.binary<Bits>([](Bits a, Bits b) { return a >> (b & 63); });
    case mod:
      return block.binary<Int>([](Int a, Int b) {
        const Int rest = b == 0 || b == -1 ? 0 : a % b;
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
      });
    case to_float:
      return block.unary<Int>([](Int x) { return static_cast<float>(x); });
    case index:
      return block.unary<Int>([last = step.integer - 1](Int x) {
        return x < 0 ? 0 : x > last ? last : x;
      });
    default:
      fail_run("the CPU has no {} of integers", name_of(step.op));
  }
}

void apply_to_floats(const Step& step, const Block& block) {
  using enum ir::Op;
  const auto unary = [&](auto function) { block.unary<float>(function); };
  const auto binary = [&](auto function) { block.binary<float>(function); };
  switch (step.op) {
    case add:
      return binary(std::plus<float>{});
    case sub:
      return binary(std::minus<float>{});
    case mul:
      return binary(std::multiplies<float>{});
    case div:
      return binary(std::divides<float>{});
    case max:  // these two keep a NaN, which a diverged run must not lose
      return binary([](float a, float b) { return (a < b) | std::isnan(b) ? b : a; });
    case min:
      return binary([](float a, float b) { return (b < a) | std::isnan(b) ? b : a; });
    case less:
      return binary([](float a, float b) { return a < b ? 1.0F : 0.0F; });
    case equal:
      return binary([](float a, float b) { return a == b ? 1.0F : 0.0F; });
    case select:
      return block.select<float>();
    case square:
      return unary([](float x) { return x * x; });
    case abs:
      return unary([](float x) { return std::fabs(x); });
    case exp2:
      return unary([](float x) { return fast_exp2(x); });
    case expm1:
      return unary([](float x) { return std::expm1(x); });
    case log:
      return unary([](float x) { return std::log(x); });
    case tanh:
      return unary([](float x) { return fast_tanh(x); });
    case sigmoid:
      return unary([](float x) { return cpu::sigmoid(x); });
    case erf:
      return unary([](float x) { return std::erf(x); });
    case sqrt:
      return unary([](float x) { return std::sqrt(x); });
    case rsqrt:
      return unary([](float x) { return 1 / std::sqrt(x); });
    case sin:
      return unary([](float x) { return fast_sin(x, 0); });
    case cos:
      return unary([](float x) { return fast_sin(x, 0.5); });
    case floor:
      return unary([](float x) { return std::floor(x); });
    case round:
      return unary([](float x) { return bf16_to_float(float_to_bf16(x)); });
    case index:
      return unary([last = step.integer - 1](float x) {
        return x >= 0 ? std::min(static_cast<int64_t>(std::min(x, 0x1p31F)), last) : 0;
      });
    case row_sum:
      return block.reduce(step.map.group,
                          [](const float* x, int64_t size) { return sum(x, size); });
    case row_max:
      return block.reduce(step.map.group,
                          [](const float* x, int64_t size) { return largest(x, size); });
    default:
      fail_run("the CPU has no {} of floats", name_of(step.op));
  }
}

}  // namespace

void apply(const Step& step, bool on_ints, const std::array<Rows, 3>& in, Rows out, int64_t rows,
           int64_t width) {
  // Rows that follow each other make one long row, whose loop runs faster.
  const auto joins = [&](const Rows& operand) {
    return operand.stride == (operand.is_single ? 0 : width * size_of(DType::f32));
  };
  const bool is_one_row = !on_ints && !ir::is_reduction(step.op) && joins(out) &&
                          std::all_of(in.begin(), in.begin() + std::ssize(step.in), joins);
  const Block block{in, out, is_one_row ? 1 : rows, is_one_row ? rows * width : width};
  if (on_ints) return apply_to_ints(step, block);
  vectorized([&] { apply_to_floats(step, block); });
}

}  // namespace stoker::cpu
