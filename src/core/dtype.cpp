#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace stoker {
namespace {

constexpr int mantissa_bits(DType type) { return type == DType::e4m3 ? 3 : 2; }
constexpr int lowest_exponent(DType type) { return type == DType::e4m3 ? -6 : -14; }

}  // namespace

const char* name_of(DType type) {
  constexpr std::array names{"f32", "bf16", "e4m3", "e5m2", "i32", "byte", "i64"};
  return names.at(static_cast<size_t>(type));
}

float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t float_to_bf16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float fp8_to_float(uint8_t bits, DType type) {
  const int width = mantissa_bits(type);
  const int exponent = (bits & 0x7F) >> width;
  const int mantissa = bits & ((1 << width) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << width);
  float magnitude = std::ldexp(static_cast<float>(significand),
                               std::max(exponent - 1, 0) + lowest_exponent(type) - width);
  if (magnitude > largest_fp8(type)) {
    magnitude = type == DType::e5m2 && mantissa == 0 ? std::numeric_limits<float>::infinity()
                                                     : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

uint8_t float_to_fp8(float value, DType type) {
  if (std::isnan(value)) return 0x7F;
  const int width = mantissa_bits(type);
  const float magnitude = std::min(std::fabs(value), largest_fp8(type));
  const int exponent = std::max(std::ilogb(magnitude), lowest_exponent(type));
  // A significand that rounds up to the next power of two carries into the exponent field.
  const auto significand = static_cast<int>(std::rint(std::ldexp(magnitude, width - exponent)));
  const int code = ((exponent - lowest_exponent(type)) << width) + significand;
  return static_cast<uint8_t>(code | (std::signbit(value) ? 0x80 : 0));
}

}  // namespace stoker
