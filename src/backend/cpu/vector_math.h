#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

// Arithmetic written so that the compiler can vectorise the loops around it.
namespace stoker::cpu {

#ifdef __x86_64__
template <typename Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma"),
  gnu::flatten]] void with_avx512(const Body& body) {
  body();
}

template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const Body& body) {
  body();
}
#endif

// Compiles `body`, and all that it calls, once for each vector width, and runs the widest that
// this CPU has.
template <typename Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl")) return with_avx512(body);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(body);
#endif
  body();
}

// 2^n * 2^f, with n whole and |f| <= 1/2. Below about -127 it is exactly 0; NaN stays NaN.
inline float fast_exp2(float power) {
  power = power < -127 ? -127 : power;
  power = power > 127 ? 127 : power;
  const float n = std::rint(power);
  const float f = power - n;
  // Adding 2^23 leaves the biased exponent in the lowest bits.
  const auto two_to_n = std::bit_cast<float>(std::bit_cast<uint32_t>(n + (0x1p23F + 127)) << 23);
  // A least-squares fit, closer than f32 can tell.
  float two_to_f = 1.53707048e-04F;
  two_to_f = two_to_f * f + 1.33998483e-03F;
  two_to_f = two_to_f * f + 9.61837325e-03F;
  two_to_f = two_to_f * f + 5.55032904e-02F;
  two_to_f = two_to_f * f + 2.40226485e-01F;
  two_to_f = two_to_f * f + 6.93147206e-01F;
  return (two_to_f * f + 1) * two_to_n;
}

inline float fast_exp(float x) { return fast_exp2(x * 1.44269504F); }

// The sine of x plus `half_turns` times pi, by Taylor's series around the nearest zero.
inline float fast_sin(float x, double half_turns) {
  const double halves = x * std::numbers::inv_pi + half_turns;
  const double zero = std::rint(halves);
  const double odd = std::fabs(zero - 2 * std::rint(zero / 2));
  const auto y = static_cast<float>((halves - zero) * (1 - 2 * odd) * std::numbers::pi);
  const float z = y * y;
  float series = -1.0F / 39916800;
  series = series * z + 1.0F / 362880;
  series = series * z - 1.0F / 5040;
  series = series * z + 1.0F / 120;
  series = series * z - 1.0F / 6;
  return (series * z + 1) * y;
}

inline float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }

inline float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

inline float sum(const float* x, int64_t size) {
  float total = 0;
  for (int64_t i = 0; i < size; ++i) total += x[i];
  return total;
}

inline float dot(const float* x, const float* y, int64_t size) {
  float total = 0;
  for (int64_t i = 0; i < size; ++i) total += x[i] * y[i];
  return total;
}

inline float largest(const float* x, int64_t size) {
  float most = x[0];
#pragma omp simd reduction(max : most)
  for (int64_t i = 0; i < size; ++i) most = x[i] > most ? x[i] : most;
  return most;
}

// to = factor * from. They may be the same.
inline void set_scaled(float* to, float factor, const float* from, int64_t size) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) to[i] = factor * from[i];
}

// to += factor * from
inline void add_scaled(float* to, float factor, const float* from, int64_t size) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
}

inline void add(float* to, const float* from, int64_t size) { add_scaled(to, 1, from, size); }

}  // namespace stoker::cpu
