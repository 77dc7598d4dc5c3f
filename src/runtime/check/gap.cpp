#include "runtime/check/gap.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace stoker {
namespace {

// Near f32's end, the CPU's exponential saturates where a GPU's overflows.
constexpr double kLargestJudged = 1e30;

std::array<float, 256> values_of(DType fp8) {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) {
    values[code] = fp8_to_float(static_cast<uint8_t>(code), fp8);
  }
  return values;
}

const std::array<float, 256> kE4m3 = values_of(DType::e4m3), kE5m2 = values_of(DType::e5m2);

template <typename T>
T element(const Snapshot& snapshot, int64_t index) {
  T number;
  std::memcpy(&number, snapshot.bytes.data() + index * sizeof(T), sizeof(T));
  return number;
}

}  // namespace

double last_place(DType type) {
  if (type == DType::e5m2) return 0x1p-2;
  if (type == DType::e4m3) return 0x1p-3;
  return type == DType::bf16 ? 0x1p-7 : 0;
}

int64_t span_bytes(Value value) {
  return ((value.rows - 1) * value.pitch() + value.cols) * size_of(value.dtype);
}

Snapshot::Snapshot(Value of, const void* from)
    : value(of),
      bytes(static_cast<const std::byte*>(from),
            static_cast<const std::byte*>(from) + span_bytes(of)) {}

double Snapshot::at(int64_t row, int64_t col) const {
  constexpr int64_t kPrimeThatFitsADouble = 1'000'003;
  const int64_t index = row * value.pitch() + col;
  switch (value.dtype) {
    case DType::f32:
      return element<float>(*this, index);
    case DType::bf16:
      return bf16_to_float(element<uint16_t>(*this, index));
    case DType::e4m3:
      return kE4m3[element<uint8_t>(*this, index)];
    case DType::e5m2:
      return kE5m2[element<uint8_t>(*this, index)];
    case DType::i32:
      return element<int32_t>(*this, index);
    case DType::i64:
      return static_cast<double>(element<int64_t>(*this, index) % kPrimeThatFitsADouble);
    default:
      return element<uint8_t>(*this, index);
  }
}

bool Snapshot::is_finite() const {
  for (int64_t row = 0; row < value.rows; ++row) {
    for (int64_t col = 0; col < value.cols; ++col) {
      if (!std::isfinite(at(row, col))) return false;
    }
  }
  return true;
}

Gap gap_between(const Snapshot& found, const Snapshot& reference, const Snapshot* before) {
  constexpr int64_t kLeastWorthThreads = 1 << 18;
  const Value value = reference.value;
  const bool is_integer = value.dtype == DType::i32 || value.dtype == DType::i64;
  const double place = last_place(value.dtype);
  double squares = 0, fourths = 0, excess = 0, overlap = 0, kept = 0;
#pragma omp parallel for reduction(+ : squares, fourths, excess, overlap, \
                                       kept) if (value.size() > kLeastWorthThreads)
  for (int64_t row = 0; row < value.rows; ++row) {
    for (int64_t col = 0; col < value.cols; ++col) {
      const double right = reference.at(row, col), ours = found.at(row, col);
      if (is_integer) {
        squares += 1;
        excess += ours == right ? 0 : 1;
      } else if (std::abs(right) < kLargestJudged) {
        const double start = before != nullptr ? before->at(row, col) : 0;
        const double added = right - start;
        const double beyond = std::max(
            std::abs(ours - right) - place * std::max(std::abs(ours), std::abs(right)), 0.0);
        squares += added * added;
        fourths += added * added * added * added;
        excess += std::isfinite(ours) ? beyond * beyond : INFINITY;
        overlap += added * (ours - right);
        kept += start * start;
      }
    }
  }
  // What is added to a far larger number is partly lost in f32's rounding.
  const double size = std::sqrt(squares + 1e-8 * kept + 1e-60);
  return {size, std::sqrt(excess), std::isfinite(overlap) ? std::abs(overlap) / size : 0,
          place * std::sqrt(fourths) / size};
}

// Special-function instructions have 11 bits and FP8 sums 14. Attention rounds its weights to bf16,
// and each of Muon's iterations magnifies the bf16 rounding of those before.
double tolerance_of(const KernelOp& op) {
  // Each addition to those 14 bits rounds towards zero, for up to 2,048 terms in a row.
  if (const auto* matmul = std::get_if<op::Matmul>(&op);
      matmul != nullptr && is_fp8(matmul->a.dtype)) {
    return std::clamp(static_cast<double>(matmul->k()) * 0x1p-16, 3e-3, 2e-2);
  }
  if (std::holds_alternative<op::Muon>(op)) return 0.1;
  const bool attends = std::holds_alternative<op::Attention>(op) ||
                       std::holds_alternative<op::AttentionBackward>(op);
  return attends ? 1e-2 : 3e-3;
}

}  // namespace stoker
