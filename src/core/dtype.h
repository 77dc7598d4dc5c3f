#pragma once

#include <cstdint>

namespace stoker {

enum class DType : uint8_t { f32, bf16, e4m3, e5m2, i32, byte, i64 };

constexpr int64_t size_of(DType type) {
  if (type == DType::i64) return 8;
  if (type == DType::f32 || type == DType::i32) return 4;
  return type == DType::bf16 ? 2 : 1;
}

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

constexpr float largest_fp8(DType type) { return type == DType::e4m3 ? 448.0F : 57344.0F; }

// The conversion state of one FP8 tensor: real value = stored value * scale. Whoever writes the
// tensor divides by `scale`, saturates, and raises `amax` to the largest real magnitude it saw.
struct Fp8Scale {
  float scale;
  float amax;
};

const char* name_of(DType type);

// Host conversions. Narrowing rounds to nearest even; FP8 saturates, as the GPU's casts do.
float bf16_to_float(uint16_t bits);
uint16_t float_to_bf16(float value);
float fp8_to_float(uint8_t bits, DType type);
uint8_t float_to_fp8(float value, DType type);

}  // namespace stoker
