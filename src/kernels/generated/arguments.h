#pragma once

#include <bit>
#include <cstdint>

// What the host and generated kernels both know.
namespace stoker::kernels {

// Describes a tensor, and the box that one copy moves, to Hopper's copy engine.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// Divides numbers below 2^31 by multiplying, since a GPU's division takes hundreds of cycles.
class Divisor {
 public:
  Divisor() = default;
  constexpr explicit Divisor(int64_t value)
      : value_(value),
        shift_(31 + std::bit_width(value_ - 1)),
        multiplier_(((uint64_t{1} << shift_) + value_ - 1) / value_) {}

  constexpr uint32_t value() const { return value_; }
  constexpr uint32_t quotient(uint32_t x) const { return uint64_t{x} * multiplier_ >> shift_; }
  constexpr uint32_t remainder(uint32_t x) const { return x - quotient(x) * value_; }

 private:
  uint32_t value_ = 1, shift_ = 0, multiplier_ = 1;
};

// All that a body's code leaves open, so that layers, batch sizes and settings share a kernel.
struct BodyArguments {
  static constexpr int kMostWords = 64;
  static constexpr int kMostSettings = 32;

  uint64_t words[kMostWords];  // addresses, and strides that depend on the number of rows
  float settings[kMostSettings];
  int32_t rows, first_row;
  Divisor length;

  template <typename T>
  constexpr T* at(int word) const {
    return __builtin_bit_cast(T*, words[word]);
  }
};

// A scatter's rows, sorted by index, are cut into chunks of this many.
inline constexpr int kScatterChunkRows = 64;

// A transposed FP8 copy is written in strips of this many rows, so that each column's piece fills
// a 32-byte sector.
inline constexpr int kStripRows = 32;

}  // namespace stoker::kernels
