#include "backend/cpu/formats.h"

#include <cmath>

#include "backend/cpu/kernels.h"

namespace stoker::cpu {

void read_elements(const Tensor& from, int64_t first, int64_t count, float scale, float* to) {
  if (from.dtype == DType::f32) {
    std::copy_n(from.as<float>() + first, count, to);
  } else if (from.dtype == DType::bf16) {
    std::transform(from.as<uint16_t>() + first, from.as<uint16_t>() + first + count, to,
                   bf16_to_float);
  } else {
    const uint8_t* codes = from.as<uint8_t>() + first;
    for (int64_t i = 0; i < count; ++i) to[i] = scale * fp8_to_float(codes[i], from.dtype);
  }
}

void write_elements(const float* from, int64_t count, const Tensor& to, int64_t first) {
  if (to.dtype == DType::f32) {
    std::copy_n(from, count, to.as<float>() + first);
  } else {
    std::transform(from, from + count, to.as<uint16_t>() + first, float_to_bf16);
  }
}

float cast_row(const float* from, int64_t row, int64_t cols, const Fp8Output& to) {
  const DType type = to.plain ? to.plain.dtype : to.transposed.dtype;
  float amax = 0;
  for (int64_t c = 0; c < cols; ++c) {
    amax = larger_magnitude(amax, std::fabs(from[c]));
    const uint8_t code = float_to_fp8(from[c] / to.scale->scale, type);
    if (to.plain) to.plain.as<uint8_t>()[row * to.plain.pitch() + c] = code;
    if (to.transposed) to.transposed.as<uint8_t>()[c * to.transposed.pitch() + row] = code;
  }
  return amax;
}

void raise_amax(Fp8Scale& scale, std::span<const float> magnitudes) {
  for (const float magnitude : magnitudes) scale.amax = larger_magnitude(scale.amax, magnitude);
}

Matrix widen(Context& cpu, Value operand, Value scale) {
  if (operand.dtype == DType::f32) return cpu(operand);
  const Tensor stored = cpu.tensor(operand);
  const float* factor = cpu.address<float>(scale);
  const Matrix real = cpu.scratch(operand.rows, operand.cols);
  cpu.for_each_row(real.rows, [&](int64_t r) {
    read_elements(stored, r * stored.pitch(), real.cols, factor != nullptr ? *factor : 1, real[r]);
  });
  return real;
}

Matrix result_of(Context& cpu, Value out) {
  return out.dtype == DType::f32 ? cpu(out) : cpu.scratch(out.rows, out.cols);
}

void put_in_place(Context& cpu, Matrix result, Value out) {
  const Tensor stored = cpu.tensor(out);
  cpu.for_each_row(out.dtype == DType::f32 ? 0 : out.rows, [&](int64_t r) {
    write_elements(result[r], out.cols, stored, r * stored.pitch());
  });
}

void quantize(Context& cpu, Matrix x, const Fp8Values& fp8) {
  if (!fp8) return;
  const Fp8Output to = cpu.tensors(fp8);
  auto* row_amax = cpu.scratch_array<float>(x.rows);
  cpu.for_each_row(x.rows, [&](int64_t r) { row_amax[r] = cast_row(x[r], r, x.cols, to); });
  cpu.for_each_task(1, [&](int64_t) { raise_amax(*to.scale, {row_amax, row_amax + x.rows}); });
}

void run(Context& cpu, const op::QuantizeGroup& op) {
  for (const auto& [x, fp8] : op.members) quantize(cpu, widen(cpu, x), fp8);
}

void run(Context& cpu, const op::Convert& op) {
  const float* factor = cpu.address<float>(op.factor);
  const ThreadScratch scratch = cpu.thread_scratch(1, Context::kElementsPerTask);
  for (const op::Convert::Member& member : op.members) {
    const Tensor from = cpu.tensor(member.from), to = cpu.tensor(member.to);
    cpu.for_each_range(to.size(), Context::kElementsPerTask, [&](int64_t first, int64_t count) {
      float* values = scratch.mine()[0];
      if (from) {
        read_elements(from, first, count, 1, values);
      } else {
        std::fill_n(values, count, 0.0F);
      }
      for (int64_t i = 0; factor != nullptr && i < count; ++i) values[i] *= *factor;
      write_elements(values, count, to, first);
    });
  }
}

}  // namespace stoker::cpu
