#include "gpu/ops/cases.h"

#include <array>
#include <bit>
#include <cmath>

#include "core/random.h"

namespace stoker {
namespace {

constexpr DType kF32 = DType::f32;
constexpr DType kBf16 = DType::bf16;

// The GPU rounds a mix to bf16 before it normalises it. Mixes of these need no rounding.
float eighths(uint64_t seed) { return static_cast<float>(Random(seed).below(49) - 24) / 8; }
float mix_a(int64_t i) { return eighths(2 * i); }
float mix_b(int64_t i) { return eighths(2 * i + 1); }

op::Mix random_mix(OpCase& test, int64_t rows, int64_t cols) {
  return {test.filled(rows, cols, kBf16, mix_a), test.filled(rows, cols, kBf16, mix_b),
          test.scalar(1.5F), test.scalar(-0.5F), test.result(rows, cols)};
}

// With independent terms, a scale's gradient could cancel to less than fp32's rounding of them.
float leaning_towards_mix_b(int64_t i) {
  return mix_b(i) / 2 + 0.5F + static_cast<float>(Random(~i).normal());
}

op::MixBackward gradient_of(OpCase& test, const op::Mix& mix, const Copies& copies) {
  const int64_t rows = mix.a.rows;
  const int64_t cols = mix.a.cols;
  return {.a = mix.a,
          .b = mix.b,
          .a_scale = mix.a_scale,
          .b_scale = mix.b_scale,
          .d_b_so_far = test.random(rows, cols),
          .d_a = test.result(rows, cols),
          .d_b = test.result(rows, cols),
          .d_a_scale = test.scalar(2),
          .d_b_scale = test.scalar(-3),
          .fp8 = test.fp8(rows, cols, copies)};
}

op::Norm norm_of(OpCase& test, Value x, NormStyle style, bool with_result) {
  const bool layer = style == NormStyle::layer;
  return {.x = x,
          .gain = style == NormStyle::gainless ? Value{} : test.random(1, x.cols, kF32, 0.3F, 1),
          .bias = layer ? test.random(1, x.cols, kF32) : Value{},
          .out = with_result ? test.result(x.rows, x.cols) : Value{},
          .mean = layer ? test.result(x.rows, 1, kF32) : Value{},
          .rstd = test.result(x.rows, 1, kF32),
          .epsilon = 0.01F};
}

op::HeadRotation random_rotation(OpCase& test, int64_t rows, const HeadLayout& heads,
                                 bool normalize) {
  const int64_t half = heads.head_size / 2;
  const Value table = test.filled(heads.length, heads.head_size, kF32, [=](int64_t i) {
    const auto angle = static_cast<float>(7 * Random(i / (2 * half) * half + i % half).uniform());
    return i / half % 2 == 0 ? std::cos(angle) : std::sin(angle);
  });
  const int64_t rotated = heads.heads + heads.kv_heads;
  return {table, heads, normalize ? test.result(rows, rotated, kF32) : Value{}, 0.01F};
}

Value sorted_order(OpCase& test, Value tokens, int64_t vocab) {
  const Value order = test.result(tokens.rows, 1, DType::i32);
  test.add(op::SortTokens{tokens, order, vocab});
  return order;
}

Value settings_value(OpCase& test, const UpdateSettings& settings) {
  const auto fields = std::bit_cast<std::array<float, sizeof(settings) / sizeof(float)>>(settings);
  return test.filled(1, std::ssize(fields), kF32, [=](int64_t i) { return fields.at(i); });
}

}  // namespace

OpCase norm_case(const NormShape& shape) {
  OpCase test;
  const auto [rows, cols, style, with_mix, copies] = shape;
  const op::Mix mix = with_mix ? random_mix(test, rows, cols) : op::Mix{};
  const Value x = with_mix ? mix.out : test.random(rows, cols, kBf16, 2, 3);
  op::Norm norm = norm_of(test, x, style, !copies.plain);
  norm.fp8 = test.fp8(rows, cols, copies);
  if (with_mix) norm.x = {};
  test.add(with_mix ? Op(op::MixNorm{mix, norm}) : Op(norm));
  return test;
}

OpCase norm_backward_case(const NormShape& shape, bool bare) {
  OpCase test;
  const auto [rows, cols, style, with_mix, copies] = shape;
  const op::Mix mix = with_mix ? random_mix(test, rows, cols) : op::Mix{};
  if (with_mix) test.prepare(mix);
  const op::Norm norm =
      norm_of(test, with_mix ? mix.out : test.random(rows, cols, kBf16, 2, 3), style, true);
  test.prepare(norm);
  const bool from_result = bare && !with_mix && style == NormStyle::gainless;
  const Value d_out = with_mix ? test.filled(rows, cols, kBf16, leaning_towards_mix_b)
                               : test.random(rows, cols, kBf16, 1, 0.5F);
  op::NormBackward backward{.d_out = d_out,
                            .x = from_result ? norm.out : norm.x,
                            .gain = norm.gain,
                            .mean = norm.mean,
                            .rstd = norm.rstd,
                            .x_is_normalized = from_result,
                            .d_x_so_far = bare ? Value{} : test.random(rows, cols),
                            .d_gain = norm.gain ? test.random(1, cols, kF32) : Value{},
                            .d_bias = norm.bias ? test.random(1, cols, kF32) : Value{}};
  if (with_mix) {
    test.add(op::MixNormBackward{backward, gradient_of(test, mix, copies)});
  } else {
    backward.d_x = test.result(rows, cols);
    if (style == NormStyle::layer && !bare) backward.d_x_column_sums = test.random(1, cols, kF32);
    if (bare && !copies.plain && !copies.transposed)
      backward.d_out_scales = test.random(rows, 1, kF32, 0.2F, 1);
    backward.fp8 = test.fp8(rows, cols, copies);
    test.add(backward);
  }
  return test;
}

OpCase mix_case(int64_t rows, int64_t cols) {
  OpCase test;
  test.add(random_mix(test, rows, cols));
  return test;
}

OpCase mix_backward_case(int64_t rows, int64_t cols, const Copies& copies) {
  OpCase test;
  const op::Mix mix = random_mix(test, rows, cols);
  op::MixBackward backward = gradient_of(test, mix, copies);
  test.prepare(mix);
  backward.d_out = mix.out;
  test.add(backward);
  return test;
}

OpCase activation_case(ActivationKind kind, int64_t rows, int64_t cols, bool backward) {
  OpCase test;
  const Value x = test.random(rows, kind == ActivationKind::swiglu ? 2 * cols : cols, kBf16, 3);
  const op::Activation forward{kind, x, test.result(rows, cols)};
  if (!backward) {
    test.add(forward);
    return test;
  }
  test.prepare(forward);
  const Value saved = kind == ActivationKind::relu_squared ? forward.out : x;
  test.add(op::ActivationBackward{kind, test.random(rows, cols), saved, test.result(rows, x.cols)});
  return test;
}

OpCase column_sum_case(int64_t rows, int64_t cols, DType dtype) {
  OpCase test;
  const Value scale = is_fp8(dtype) ? test.random(1, 2, kF32, 0.1F, 3) : Value{};
  test.add(op::ColumnSum{test.random(rows, cols, dtype), test.random(1, cols, kF32), scale});
  return test;
}

OpCase quantize_case(int64_t rows, int64_t cols, const Copies& copies) {
  OpCase test;
  test.add(op::Quantize{test.random(rows, cols), test.fp8(rows, cols, copies)});
  return test;
}

OpCase rotary_case(int64_t rows, const HeadLayout& heads, bool normalize) {
  OpCase test;
  test.add(op::Rotary{test.random(rows, heads.packed_width(), kBf16, 2),
                      random_rotation(test, rows, heads, normalize)});
  return test;
}

OpCase rotary_backward_case(int64_t rows, const HeadLayout& heads, bool normalize,
                            const Copies& copies) {
  OpCase test;
  const int64_t cols = heads.packed_width();
  const op::Rotary forward{test.random(rows, cols, kBf16, 2),
                           random_rotation(test, rows, heads, normalize)};
  test.prepare(forward);
  test.add(op::RotaryBackward{test.random(rows, cols), normalize ? forward.qkv : Value{},
                              forward.rotation, test.fp8(rows, cols, copies)});
  return test;
}

OpCase embed_case(int64_t rows, int64_t cols, int64_t vocab, int64_t positions, bool backward) {
  OpCase test;
  const DType dtype = backward ? kF32 : kBf16;
  const Value tokens = test.tokens(rows, vocab);
  const Value table = test.random(vocab, cols, dtype);
  const Value position_table = positions > 0 ? test.random(positions, cols, dtype) : Value{};
  if (backward) {
    const Value order = sorted_order(test, tokens, vocab);
    test.add(op::EmbedBackward{tokens, order, test.random(rows, cols), table, position_table});
  } else {
    test.add(op::Embed{tokens, table, position_table, test.result(rows, cols)});
  }
  return test;
}

OpCase value_embed_case(int64_t rows, const HeadLayout& heads, int64_t vocab, bool backward) {
  OpCase test;
  const Value qkv = test.random(rows, heads.packed_width());
  const Value tokens = test.tokens(rows, vocab);
  const Value table = test.random(vocab, heads.kv_width());
  const Value gate = test.random(rows, heads.kv_heads, kF32, 0.3F, 1);
  if (backward) {
    const Value order = sorted_order(test, tokens, vocab);
    test.add(op::ValueEmbedBackward{qkv, tokens, order, table, gate, heads,
                                    test.result(rows, heads.kv_heads, kF32),
                                    test.random(vocab, heads.kv_width(), kF32)});
  } else {
    test.add(op::ValueEmbed{qkv, tokens, table, gate, heads});
  }
  return test;
}

OpCase gate_case(int64_t rows, int64_t cols, int64_t heads, int64_t channels, bool backward) {
  OpCase test;
  const op::Gate forward{test.random(rows, cols), test.random(heads, channels, kF32, 0.3F),
                         test.result(rows, heads, kF32)};
  if (!backward) {
    test.add(forward);
    return test;
  }
  test.prepare(forward);
  test.add(op::GateBackward{test.random(rows, heads, kF32), forward.out, forward.x, forward.weight,
                            test.random(rows, cols), test.random(heads, channels, kF32)});
  return test;
}

OpCase cross_entropy_case(const LossShape& shape) {
  OpCase test;
  // Padding holds huge logits, which must count for nothing.
  const Value logits = test.filled(shape.rows, shape.cols, kBf16, [=](int64_t i) {
    return i % shape.cols < shape.vocab ? shape.center + shape.spread * Random(i).normal() : 1e4F;
  });
  const Value targets = test.filled(shape.rows, 1, DType::i32, [=](int64_t row) {
    const std::array<int64_t, 3> special{shape.vocab - 1, -1, 0};
    return static_cast<float>(row < 3 ? special.at(row) : Random(row).below(shape.vocab));
  });
  const Copies copies{shape.fp8, false, DType::e5m2, shape.gradient_scale};
  test.add(op::CrossEntropy{logits, targets, test.result(shape.rows, 1, kF32), shape.vocab,
                            shape.cap, shape.gradient_scale,
                            test.fp8(shape.rows, shape.cols, copies)});
  return test;
}

OpCase adamw_case(int64_t size, float step) {
  OpCase test;
  const Value second_moment =
      test.filled(1, size, kF32, [](int64_t i) { return static_cast<float>(Random(i).uniform()); });
  const Value master = test.random(1, size, kF32);
  const Value weights = test.result(1, size);
  test.also_expect(op::Cast{master, weights});
  test.add(op::AdamW{{master, test.random(1, size, kF32), weights},
                     test.random(1, size, kF32),
                     second_moment,
                     settings_value(test, {0.5F, 0.7F, step}),
                     {0.6F, 0.8F, 0.95F, 0.01F, 0.3F}});
  return test;
}

OpCase muon_case(const MuonShape& shape) {
  OpCase test;
  const auto& [count, rows, cols, iterations, with_weights, gradient] = shape;
  op::Muon muon{{}, settings_value(test, {0.5F, 0.7F, 3, 0.9F, 0.6F}), {1, 0.95F, iterations}};
  for (int64_t index = 0; index < count; ++index) {
    const float spread = with_weights ? 1 / std::sqrt(static_cast<float>(rows * cols)) : 0;
    const Value master = test.random(rows, cols, kF32, spread);
    const Value slope = gradient ? test.filled(rows, cols, kF32, gradient)
                                 : test.random(rows, cols, kF32, static_cast<float>(1 + index));
    const float variance = 1.0F / static_cast<float>(std::max(rows, cols));
    const Value weights = test.result(rows, cols);
    test.also_expect(op::Cast{master, weights});
    muon.matrices.push_back({{master, slope, weights},
                             test.random(rows, cols, kF32, gradient ? 0 : 0.5F),
                             test.random(1, std::max(rows, cols), kF32, variance / 5, variance)});
  }
  test.add(muon);
  return test;
}

}  // namespace stoker
