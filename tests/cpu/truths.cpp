#include "cpu/truths.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace stoker::testing {

Table true_norm(const Table& x, const Table& gain, const Table& bias, bool centered,
                double epsilon) {
  Table out = x;
  const auto count = static_cast<double>(x.cols);
  for (int64_t r = 0; r < x.rows; ++r) {
    double mean = 0, variance = 0;
    for (int64_t c = 0; centered && c < x.cols; ++c) mean += x(r, c) / count;
    for (int64_t c = 0; c < x.cols; ++c) variance += std::pow(x(r, c) - mean, 2) / count;
    for (int64_t c = 0; c < x.cols; ++c) {
      out(r, c) = (x(r, c) - mean) / std::sqrt(variance + epsilon);
      if (gain.rows > 0) out(r, c) *= gain(0, c);
      if (bias.rows > 0) out(r, c) += bias(0, c);
    }
  }
  return out;
}

Table true_product(MatmulLayout layout, const Table& a, const Table& b) {
  const bool flip_a = layout == MatmulLayout::tn || layout == MatmulLayout::tt;
  const bool flip_b = layout == MatmulLayout::nt || layout == MatmulLayout::tt;
  return tabulate(flip_a ? a.cols : a.rows, flip_b ? b.rows : b.cols, [&](int64_t r, int64_t c) {
    double total = 0;
    for (int64_t i = 0; i < (flip_a ? a.rows : a.cols); ++i) {
      total += (flip_a ? a(i, r) : a(r, i)) * (flip_b ? b(c, i) : b(i, c));
    }
    return total;
  });
}

Table true_activation(ActivationKind kind, const Table& x) {
  const int64_t cols = kind == ActivationKind::swiglu ? x.cols / 2 : x.cols;
  return tabulate(x.rows, cols, [&](int64_t r, int64_t c) {
    const double v = x(r, c);
    if (kind == ActivationKind::relu_squared) return std::pow(std::max(v, 0.0), 2);
    if (kind == ActivationKind::swiglu) return v / (1 + std::exp(-v)) * x(r, cols + c);
    return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
  });
}

Table true_rotation(Table qkv, const Table& table, const HeadLayout& heads, bool normalize,
                    double epsilon) {
  const int64_t half = heads.head_size / 2;
  for (int64_t r = 0; r < qkv.rows; ++r) {
    for (int64_t h = 0; h < heads.heads + heads.kv_heads; ++h) {
      double* head = &qkv(r, h * heads.head_size);
      Table turned{1, heads.head_size};
      for (int64_t j = 0; j < half; ++j) {
        const double cos = table(r % heads.length, j), sin = table(r % heads.length, half + j);
        turned(0, j) = head[j] * cos - head[half + j] * sin;
        turned(0, half + j) = head[half + j] * cos + head[j] * sin;
      }
      if (normalize) turned = true_norm(turned, {}, {}, false, epsilon);
      std::ranges::copy(turned.values, head);
    }
  }
  return qkv;
}

Table true_attention(const Table& qkv, const HeadLayout& heads, int64_t window,
                     const Table& document_starts) {
  const int64_t size = heads.head_size;
  Table out{qkv.rows, heads.query_width()};
  for (int64_t r = 0; r < qkv.rows; ++r) {
    int64_t first = r - r % heads.length;
    if (document_starts.rows > 0) first += static_cast<int64_t>(document_starts(r, 0));
    for (int64_t h = 0; h < heads.heads; ++h) {
      const double* query = &qkv.values[r * qkv.cols + h * size];
      const int64_t key_column = heads.query_width() + h * heads.kv_heads / heads.heads * size;
      double* result = &out(r, h * size);
      double total = 0;
      for (int64_t seen = std::max(first, r - window); seen <= r; ++seen) {
        const double* key = &qkv.values[seen * qkv.cols + key_column];
        const double* value = key + heads.key_width();
        double score = 0;
        for (int64_t c = 0; c < size; ++c) score += query[c] * key[c];
        const double odds = std::exp(score / std::sqrt(static_cast<double>(size)));
        total += odds;
        for (int64_t c = 0; c < size; ++c) result[c] += odds * value[c];
      }
      for (int64_t c = 0; c < size; ++c) result[c] /= total;
    }
  }
  return out;
}

Table true_losses(const Table& logits, const std::vector<int32_t>& targets, int64_t vocab,
                  double cap) {
  return tabulate(logits.rows, 1, [&](int64_t r, int64_t) {
    if (targets[r] < 0) return 0.0;
    const auto score = [&](int64_t c) {
      return cap == 0 ? logits(r, c) : cap * std::tanh(logits(r, c) / cap);
    };
    double total = 0;
    for (int64_t c = 0; c < vocab; ++c) total += std::exp(score(c));
    return std::log(total) - score(targets[r]);
  });
}

Table rotation_table(const HeadLayout& heads) {
  const int64_t half = heads.head_size / 2;
  return tabulate(heads.length, heads.head_size, [&](int64_t position, int64_t c) {
    const double angle = static_cast<double>(position) *
                         std::pow(100, -static_cast<double>(c % half) / static_cast<double>(half));
    return c < half ? std::cos(angle) : std::sin(angle);
  });
}

}  // namespace stoker::testing
