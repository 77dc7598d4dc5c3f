#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "core/random.h"
#include "model/builder.h"
#include "model/layers.h"
#include "runtime/run_plan.h"

// Seeded random programs over all that a model can write. Every value stays near 1, and no loss
// jumps when a float changes a little, so two roundings of one program stay close.
namespace stoker::testing {

class Dice {
 public:
  Dice(uint64_t seed, const char* purpose, bool gpu) : for_gpu(gpu), random_(seed, purpose) {}

  int64_t from(int64_t least, int64_t most) { return least + random_.below(most - least + 1); }
  bool one_in(int64_t count) { return random_.below(count) == 0; }
  double between(double least, double most) { return std::lerp(least, most, random_.uniform()); }

  template <typename T>
  T one_of(const std::vector<T>& choices) {
    return choices[random_.below(std::ssize(choices))];
  }

  int64_t divisor_of(int64_t number) {
    std::vector<int64_t> divisors;
    for (int64_t divisor = 1; divisor <= number; ++divisor) {
      if (number % divisor == 0) divisors.push_back(divisor);
    }
    return one_of(divisors);
  }

  // The inputs or outputs of a matmul. Multiples of 16 can be in FP8, and be split.
  int64_t matmul_size() {
    if (!for_gpu) return one_in(2) ? from(3, 50) : 16 * from(1, 3);
    const int64_t most = one_in(4) ? 1104 : 272;
    return one_in(3) ? 8 * from(3, most / 8) : 16 * from(2, most / 16);
  }

  const bool for_gpu;

 private:
  Random random_;
};

// No rotary scaling is used, so that key carries the seed, and in its lowest bit `for_gpu`.
class RandomModel : public ModelBuilder {
 public:
  explicit RandomModel(const ModelConfig& model)
      : ModelBuilder(model),
        dice_(model.rotary_original_context / 2, "model", model.rotary_original_context % 2 == 1) {}

  Expr loss() override {
    Expr x = kept(normalised(embedding("embed", tokens, config.vocab, config.width, kInit)));
    for (int64_t index = 0; index < config.layers; ++index) {
      enter_layer(index);
      const Expr n = dice_.one_in(4) ? x : normalised(x);
      const int64_t kind = dice_.from(0, 2);
      const Expr branch = kind == 0 ? attended(n) : kind == 1 ? gated(n) : mlp(n);
      x = changed(x + projected(branch, config.width), 1);
    }
    enter_layer(-1);
    return with_extra_terms(head(normalised(x)), x);
  }

 private:
  static constexpr Init kInit{Init::Kind::normal, 0.1};

  std::string name(const char* kind) { return kind + std::to_string(names_++); }
  Expr kept(Expr x) { return earlier_.emplace_back(x); }
  Expr gains(int64_t cols) { return vector(name("gains"), cols, constant_init(0.8)); }

  Expr normalised(Expr x) {
    const int64_t kind = dice_.from(0, 3);
    if (kind == 0) return layer_norm(x, 0.1);
    if (kind == 1) return rms_norm(x, 0.1, dice_.divisor_of(x.cols()));
    const Expr n = rms_norm(x, setting(0.01));
    return kind == 2 ? n : n * gains(x.cols());
  }

  Expr computed_weight(int64_t rows, int64_t cols, Role role) {
    const Expr weight = matrix(name("weight"), rows, cols, kInit, role);
    switch (dice_.from(0, 4)) {
      case 0:
        return weight * gains(dice_.divisor_of(cols));
      case 1:
        return tanh(weight) + 0.5 * weight;
      case 2:
        return weight * rsqrt(sum(square(weight)) + 0.5);
      case 3:
        return weight - 0.5 * roll(weight, cols, 1);
      default:
        return weight + matrix(name("weight"), rows, cols, kInit, role);
    }
  }

  Expr projected(Expr x, int64_t outputs) {
    const int64_t kind = dice_.from(0, 7);
    if (kind == 0) {
      const Expr weight = computed_weight(outputs, x.cols(), Role::matrix);
      return kept(matmul(x, weight, name("computed")));
    }
    const std::string own = name("linear");
    const bool bias = dice_.one_in(3);
    const Expr y = kept(linear(own, x, outputs, kInit, bias));
    return kind == 1 ? y + 0.5 * linear(own, cos(x), outputs, kInit, bias) : y;
  }

  // Any width on the CPU. On a GPU, only one that becomes row sums.
  Expr narrow_projection(Expr x, int64_t outputs) {
    const int64_t inputs = dice_.from(1, std::min<int64_t>(x.cols(), 70));
    const Expr some = slice(x, dice_.from(0, x.cols() - inputs), inputs);
    return linear(name("narrow"), some, outputs, kInit, dice_.one_in(3));
  }

  Expr hashed() {
    const Expr before = earlier(tokens, dice_.from(1, 3));
    const ir::Match match = longest_match(tokens % 3, 5);
    const Expr mixed = (before * 0x9E3779B97F4A7C15) ^
                       (tokens * 40499 - position() + 3 * match.length + match.next);
    return dice_.one_in(2) ? mixed : (mixed >> dice_.from(1, 40)) & 0xFFFFF;
  }

  Expr looked_up(int64_t cols) {
    const int64_t rows = dice_.from(2, 40), kind = dice_.from(0, 3);
    const Expr ids = kind == 0   ? hashed() % rows
                     : kind == 1 ? position() * 0.75 + tokens * 0.25 - 2  // clamped at both ends
                     : kind == 2 ? maximum(minimum(tokens, position() + 3), 1)
                                 : where(equal(tokens % 2, 0), tokens, shift(position(), -1));
    const Expr entries = dice_.one_in(3)
                             ? computed_weight(rows, cols, Role::embedding)
                             : matrix(name("table"), rows, cols, kInit, Role::embedding);
    return gather(entries, ids) * std::sqrt(static_cast<double>(cols));
  }

  Expr fixed_row(int64_t cols) {
    if (dice_.one_in(2)) return (column(graph, cols) % 5) * 0.25 - 0.4;
    std::vector<float> values(cols);
    for (float& value : values) value = static_cast<float>(dice_.between(-1, 1));
    return table(graph, values);
  }

  // Something that broadcasts to x: over rows, over groups, over both or not at all.
  Expr partner(Expr x) {
    const int64_t cols = dice_.one_in(2) ? x.cols() : dice_.divisor_of(x.cols());
    switch (dice_.from(0, 9)) {
      case 0:
        return dice_.one_in(2) ? setting(0.7) : constant(graph, -0.6);
      case 1:
        return gains(dice_.one_in(2) ? 1 : cols);
      case 2:
        return dice_.one_in(2) ? tanh(gains(cols)) : slice(gains(cols + 3), 2, cols);
      case 3:
        return fixed_row(cols);
      case 4:
        return looked_up(cols);
      case 5:
        return mean(sin(x), x.cols() / cols);
      case 6:
        return cos(floor(position() * 0.75 - 2) * fixed_row(cols));
      case 7:
        if (cols < 16 || !dice_.for_gpu) return narrow_projection(dice_.one_of(earlier_), cols);
        return (random(cols) - 0.5) * is_training() + 0.5;
      default: {
        const Expr old = dice_.one_of(earlier_);
        if (old.id == x.id) return cos(x);
        if (old.cols() >= cols) return tanh(slice(old, dice_.from(0, old.cols() - cols), cols));
        return cols % old.cols() == 0 ? tile(old, cols) : pad(old, cols - old.cols(), cols) + 0.3;
      }
    }
  }

  Expr unary(Expr x) {
    // clang-format off
    switch (dice_.from(0, 14)) {
      case 0:  return 0.5 * square(relu(x)) / (1 + abs(x)) - 0.5 * x;
      case 1:  return x + 0.25 * abs(x);
      case 2:  return exp(tanh(x)) - 1;
      case 3:  return expm1(sin(x));
      case 4:  return log(square(x) + 0.5);
      case 5:  return silu(x);
      case 6:  return erf(x) + 0.25 * cos(x);
      case 7:  return sqrt(square(x) + 1) - x;
      case 8:  return x * rsqrt(square(x) + 1);
      case 9:  return gelu(x);
      case 10: return rounded(x);
      case 11: return x * detach(sigmoid(x));
      case 12: return leaky_relu(x, 0.75);
      case 13: return square(relu(tanh(x) + 0.25));
      default: return x * (random(dice_.divisor_of(x.cols())) > 0.25 * is_training());
    }
    // clang-format on
  }

  Expr binary(Expr x) {
    Expr y = partner(x);
    if (dice_.one_in(8)) y = broadcast(y, x.shape());
    if (dice_.one_in(2)) std::swap(x, y);
    // clang-format off
    switch (dice_.from(0, 8)) {
      case 0:  return 0.7 * (x + y);
      case 1:  return x - y;
      case 2:  return x * y;
      case 3:  return x * sigmoid(y) + y;
      case 4:  return x / (square(y) + 1);
      case 5:  return 0.25 * maximum(x, y) + 0.5 * (x + y);
      case 6:  return 0.25 * minimum(x, y) + 0.5 * (x - y);
      case 7:  return where(x < y, 0.75 * x + 0.25 * y, x);
      default: return where(position() % 3, x, y) + 0.25 * equal(tokens & 1, 1) * y;
    }
    // clang-format on
  }

  Expr across_columns(Expr x) {
    const int64_t cols = x.cols(), group = dice_.divisor_of(cols), cut = dice_.from(1, cols);
    const int64_t rest = cols - cut, kind = dice_.from(0, 8);
    if (kind == 0) return x - 0.5 * mean(x, dice_.one_in(2) ? group : 0);
    if (kind == 1) return x - 0.125 * largest(x, dice_.one_in(2) ? group : 0);
    if (kind == 2) return x * tanh(tile(mean(x, group), cols) + 1);
    if (kind == 3) return roll(x, group, dice_.from(-group, group));
    if (kind == 4) return 0.7 * (x + roll(unary(x), group, dice_.from(1, group)));
    if (kind == 5) return x + 0.5 * pad(slice(x, rest, cut), dice_.from(0, rest), cols);
    if (kind == 6 || rest == 0) return normalised(x);
    const Expr left = changed(slice(x, 0, cut), 1), right = slice(x, cut, rest);
    if (kind == 7) return concat({right, left});
    return slice(concat({left, unary(right), left}), dice_.from(0, cut), cols);
  }

  Expr across_rows(Expr x) {
    switch (dice_.from(0, 4)) {
      case 0:
        return 0.7 * (x + shift(x, dice_.from(1, 3)));
      case 1:
        return shift(x, -dice_.from(1, 2)) - 0.5 * x;
      case 2:
        return earlier(x, dice_.from(1, 2));
      case 3:
        return x - 0.5 * running_sum(x) / (position() + 1);
      default:
        return x - 0.25 * running_max(x);
    }
  }

  // The same shape, after up to `most` random steps.
  Expr changed(Expr x, int64_t most) {
    for (int64_t steps = dice_.from(0, most); steps > 0; --steps) {
      const int64_t kind = dice_.from(0, 9);
      x = kept(kind < 3   ? unary(x)
               : kind < 6 ? binary(x)
               : kind < 9 ? across_columns(x)
                          : across_rows(x));
    }
    return x;
  }

  Expr mlp(Expr n) { return changed(projected(n, config.hidden), 5); }

  Expr gated(Expr n) {
    Parts parts;
    for (int64_t count = dice_.from(2, 3); count > 0; --count) {
      parts.emplace_back(name("part"), config.hidden);
    }
    const std::string own = name("parts");
    const std::vector<Expr> h = linears(own, n, parts, kInit, dice_.one_in(2));
    const Expr gate = changed(h[0], 2);
    const Expr both = dice_.one_in(2) ? silu(gate) * h[1] : gate - tanh(h[1]);
    return changed(h.size() == 3 && dice_.one_in(2) ? both + h[2] : both, 2);
  }

  // Of q's and k's heads, which in some programs are narrower than v's.
  int64_t key_size() const {
    Dice dice(config.rotary_original_context, "keys", dice_.for_gpu);
    const int64_t step = dice.for_gpu ? 8 : 1;
    return dice.one_in(3) ? step * dice.from(1, config.head_size / step - 1) : config.head_size;
  }

  Expr attended(Expr n) {
    const int64_t size = key_size();
    const Parts parts{{name("q"), config.heads * size},
                      {name("k"), config.kv_heads * size},
                      {name("v"), config.kv_heads * config.head_size}};
    const std::string own = name("qkv");
    std::vector<Expr> qkv = linears(own, n, parts, kInit, dice_.one_in(2));
    const bool rotates = size % 2 == 0 && dice_.one_in(2), normalises = dice_.one_in(2);
    for (size_t part = 0; part < 3; ++part) {
      if (rotates && part < 2) qkv[part] = rotate(qkv[part], position() * fixed_row(size / 2));
      if (normalises && part < 2) qkv[part] = rms_norm(qkv[part], 0.05, size);
      if (dice_.one_in(3)) qkv[part] = changed(qkv[part], 2);
    }
    if (dice_.one_in(8) && size == config.head_size) qkv[2] = qkv[1];
    Expr first_keys;
    if (config.document_separator >= 0) {
      first_keys = dice_.one_in(2) ? document_starts(tokens, config.document_separator)
                                   : position() - position() % 7;
    }
    const int64_t window = dice_.one_in(2) ? config.window : config.context;
    return changed(attention(qkv[0], qkv[1], qkv[2], config.head_size, window, first_keys), 2);
  }

  Expr head(Expr n) {
    const int64_t kind = dice_.from(0, 5), rows = config.vocab;
    const Expr weight = kind == 0   ? matrix("embed", rows, n.cols(), kInit, Role::embedding)
                        : kind == 1 ? computed_weight(rows, n.cols(), Role::head)
                                    : matrix(name("head"), rows, n.cols(), kInit, Role::head);
    return head_loss(n, weight, targets, rows, dice_.one_in(2) ? 0 : dice_.between(1, 15));
  }

  Expr with_extra_terms(Expr loss, Expr x) {
    if (dice_.one_in(4)) loss = loss * (0.5 + (position() % 3) * 0.25);
    if (dice_.one_in(4)) loss = loss * (0.5 + sigmoid(narrow_projection(x, 1)));
    if (dice_.one_in(4)) loss = loss + 0.1 * mean(square(dice_.one_of(earlier_)));
    if (dice_.one_in(6)) loss = loss + 0.3 * head(tanh(x));
    if (dice_.one_in(8)) loss = loss + 0.05 * square(loss);
    if (dice_.one_in(8)) loss = loss + mean(square(gains(7)));
    return loss;
  }

  Dice dice_;
  int64_t names_ = 0;
  std::vector<Expr> earlier_;  // each has a row for each token
};

// A step has 2 or 4 sequences. About half of the seeds give a multiple of 16 tokens, as FP8 needs.
inline PlanRequest random_request(uint64_t seed, bool for_gpu) {
  Dice dice(seed, "sizes", for_gpu);
  ModelConfig model;
  model.definition = define<RandomModel>;
  model.rotary_original_context = static_cast<int64_t>(2 * seed) + (for_gpu ? 1 : 0);
  model.positions = Positions::learned;  // which allows an odd head size
  model.layers = dice.from(2, 3);
  model.width = dice.matmul_size();
  model.hidden = dice.matmul_size();
  model.kv_heads = dice.from(1, 2);
  model.heads = model.kv_heads * dice.from(1, 3);
  model.head_size = dice.one_of(for_gpu ? std::vector<int64_t>{32, 64, 128}
                                        : std::vector<int64_t>{3, 6, 7, 8, 16, 16});
  model.vocab = for_gpu ? dice.from(100, 700) : dice.from(41, 140);
  model.document_separator = dice.one_in(3) ? 0 : -1;

  const bool suits_fp8 = dice.one_in(2);
  const int64_t sequences = suits_fp8 || dice.one_in(2) ? 4 : 2;
  model.context = suits_fp8 ? 4 * (for_gpu ? 2 * dice.from(4, 22) + 1 : dice.from(1, 3))
                            : 2 * (for_gpu ? dice.from(15, 90) : dice.from(2, 9)) + 1;
  model.window = dice.from(1, model.context - 1);
  model.window_pattern = "S";
  return {
      .model = model, .optim = OptimConfig{}, .length = model.context, .step_sequences = sequences};
}

}  // namespace stoker::testing
