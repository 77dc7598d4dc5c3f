#include "engine/evaluator.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace stoker::testing {
namespace {

using ir::Op;
using Matrix = Evaluator::Matrix;

Matrix zeros(int64_t rows, int64_t cols, bool is_int = false) {
  Matrix matrix{rows, cols};
  is_int ? matrix.ints.resize(rows * cols) : matrix.floats.resize(rows * cols);
  return matrix;
}

[[noreturn]] void unknown(Op op) { throw std::logic_error(std::string("no ") + name_of(op)); }

double of_floats(Op op, double x, double y, double z) {
  // clang-format off
  switch (op) {
    case Op::add:     return x + y;
    case Op::sub:     return x - y;
    case Op::mul:     return x * y;
    case Op::div:     return x / y;
    case Op::max:     return std::max(x, y);
    case Op::min:     return std::min(x, y);
    case Op::less:    return x < y ? 1 : 0;
    case Op::equal:   return x == y ? 1 : 0;
    case Op::select:  return x != 0 ? y : z;
    case Op::square:  return x * x;
    case Op::abs:     return std::abs(x);
    case Op::exp2:    return std::exp2(x);
    case Op::expm1:   return std::expm1(x);
    case Op::log:     return std::log(x);
    case Op::tanh:    return std::tanh(x);
    case Op::sigmoid: return 1 / (1 + std::exp(-x));
    case Op::erf:     return std::erf(x);
    case Op::sqrt:    return std::sqrt(x);
    case Op::rsqrt:   return 1 / std::sqrt(x);
    case Op::sin:     return std::sin(x);
    case Op::cos:     return std::cos(x);
    case Op::floor:   return std::floor(x);
    case Op::round: case Op::detach: case Op::copy: return x;
    default:          unknown(op);
  }
  // clang-format on
}

int64_t of_ints(Op op, int64_t x, int64_t y) {
  const auto a = static_cast<uint64_t>(x), b = static_cast<uint64_t>(y);
  // clang-format off
  switch (op) {
    case Op::add:         return static_cast<int64_t>(a + b);
    case Op::sub:         return static_cast<int64_t>(a - b);
    case Op::mul:         return static_cast<int64_t>(a * b);
    case Op::max:         return std::max(x, y);
    case Op::min:         return std::min(x, y);
    case Op::less:        return x < y ? 1 : 0;
    case Op::equal:       return x == y ? 1 : 0;
    case Op::bit_xor:     return x ^ y;
    case Op::bit_and:     return x & y;
    case Op::shift_right: return static_cast<int64_t>(a >> b);
    case Op::mod:         return (x % y + y) % y;
    case Op::to_float: case Op::detach: case Op::copy: return x;
    default:              unknown(op);
  }
  // clang-format on
}

// One node, from its operands' values.
class NodeValue {
 public:
  NodeValue(const ir::Graph& graph, ir::Id id, const Evaluator::Inputs& inputs,
            std::vector<const Matrix*> operands)
      : graph_(graph),
        node_(graph[id]),
        inputs_(inputs),
        in_(std::move(operands)),
        out_(zeros(
            node_.shape.rows == ir::kTokens ? std::ssize(inputs.columns.front()) : node_.shape.rows,
            node_.shape.cols, node_.is_int)) {}

  Matrix run() {
    if (node_.op == Op::result) return in_[0]->results.at(node_.a - 1);
    if (node_.op == Op::attention || node_.op == Op::attention_backward) {
      attention();
    } else if (node_.op == Op::head_loss) {
      cross_entropy(product(MatmulLayout::nt, node_.a), *in_[2]);
    } else if (node_.op == Op::cross_entropy) {
      cross_entropy(*in_[0], *in_[1]);
    } else if (node_.op == Op::odds_loss) {
      odds_loss();
    } else if (node_.op == Op::matmul) {
      out_ = product(static_cast<MatmulLayout>(node_.a), out_.cols);
    } else if (node_.op == Op::scatter || node_.op == Op::total) {
      add_rows();
    } else {
      for (int64_t r = 0; r < out_.rows; ++r) {
        for (int64_t c = 0; c < out_.cols; ++c) element(r, c);
      }
    }
    return std::move(out_);
  }

 private:
  void element(int64_t r, int64_t c) {
    const int64_t at = r * out_.cols + c, position = r % inputs_.length;
    const int64_t a = node_.a, b = node_.b;
    const auto set = [&](auto value) {
      if (node_.is_int) {
        out_.ints[at] = static_cast<int64_t>(value);
      } else {
        out_.floats[at] = static_cast<double>(value);
      }
    };
    const auto take = [&](const Matrix& from, int64_t row, int64_t col) {
      if (col < 0 || col >= from.cols) return;
      node_.is_int ? set(from.ints[row * from.cols + col]) : set(from(row, col));
    };
    switch (node_.op) {
      case Op::constant:
      case Op::setting:
        return node_.is_int ? set(a) : set(node_.number);
      case Op::parameter:
        return set(inputs_.parameters.at(a + at));
      case Op::table:
        return set(graph_.tables.at(a + at));
      case Op::input:
        return set(inputs_.columns.at(a).at(r));
      case Op::position:
        return set(position);
      case Op::column:
        return set(c);
      case Op::row_sum:
      case Op::row_max: {
        const int64_t size = in_[0]->cols / out_.cols;
        const auto first = in_[0]->floats.begin() + at * size;
        return set(node_.op == Op::row_sum ? std::accumulate(first, first + size, 0.0)
                                           : *std::max_element(first, first + size));
      }
      case Op::tile:
        return take(*in_[0], r, c % in_[0]->cols);
      case Op::roll:
        return take(*in_[0], r, c / a * a + (c + b) % a);
      case Op::slice:
        return take(*in_[0], r, c + a);
      case Op::pad:
        return take(*in_[0], r, c - a);
      case Op::concat:
        for (const Matrix* part : in_) {
          take(*part, r, c);
          c -= part->cols;
        }
        return;
      case Op::shift:
        if (position >= a && position - a < inputs_.length) take(*in_[0], r - a, c);
        return;
      case Op::scan_sum:
      case Op::scan_max: {
        double value = (*in_[0])(r, c);
        for (int64_t other = 0; other < inputs_.length; ++other) {
          if (a == 0 ? other >= position : other <= position) continue;
          const double next = (*in_[0])(r - position + other, c);
          value = node_.op == Op::scan_sum ? value + next : std::max(value, next);
        }
        return set(value);
      }
      case Op::scan_match: {
        const auto here = in_[0]->ints.begin() + r + 1;  // just past this token
        for (int64_t length = std::min(a, position); length > 0; --length) {
          for (int64_t back = 1; back + length <= position + 1; ++back) {
            if (!std::equal(here - length, here, here - back - length)) continue;
            return set(length << 32 | *(here - back));
          }
        }
        return;
      }
      case Op::gather:
        return take(*in_[0], in_[1]->ints[r], c);
      case Op::quantize:
        return set(quantized((*in_[0])(r, c)));
      case Op::transposed:
      case Op::barrier:
      case Op::accumulate:
      case Op::output:
        return take(*in_[0], r, c);
      default:
        return scalar(r, c, set);
    }
  }

  void scalar(int64_t r, int64_t c, const auto& set) {
    const auto place = [&](size_t operand) {
      const Matrix& from = *in_[operand];
      return (from.rows == 1 ? 0 : r) * from.cols + c / (out_.cols / from.cols);
    };
    const auto real = [&](size_t operand) {
      return operand < in_.size() ? in_[operand]->floats[place(operand)] : 0;
    };
    const auto whole = [&](size_t operand) {
      return operand < in_.size() ? in_[operand]->ints[place(operand)] : 0;
    };
    const bool on_ints = !in_.back()->ints.empty();
    if (node_.op == Op::index) {
      const double wanted = on_ints ? static_cast<double>(whole(0)) : real(0);
      return set(std::clamp(wanted, 0.0, static_cast<double>(node_.a - 1)));
    }
    if (!on_ints) return set(of_floats(node_.op, real(0), real(1), real(2)));
    if (node_.op == Op::select) return set(whole(real(0) != 0 ? 1 : 2));
    set(of_ints(node_.op, whole(0), whole(1)));
  }

  double quantized(double value) const {
    if (inputs_.fp8_scales.empty()) return value;
    const auto [type, scale] = inputs_.fp8_scales.at(node_.a);
    return scale * fp8_to_float(float_to_fp8(static_cast<float>(value / scale), type), type);
  }

  void add_rows() {
    const Matrix& x = *in_[0];
    for (int64_t r = 0; r < x.rows; ++r) {
      for (int64_t c = 0; c < x.cols; ++c) {
        out_(node_.op == Op::scatter ? in_[1]->ints[r] : 0, out_.cols == 1 ? 0 : c) += x(r, c);
      }
    }
  }

  Matrix product(MatmulLayout layout, int64_t cols) const {
    const Matrix &x = *in_[0], &y = *in_[1];
    const bool turns_x = transposes_a(layout), turns_y = transposes_b(layout);
    Matrix result = zeros(out_.rows, cols);
    for (int64_t r = 0; r < result.rows; ++r) {
      for (int64_t c = 0; c < cols; ++c) {
        double total = 0;
        for (int64_t k = 0; k < (turns_x ? x.rows : x.cols); ++k) {
          total += (turns_x ? x(k, r) : x(r, k)) * (turns_y ? y(c + node_.b, k) : y(k, c));
        }
        result(r, c) = total;
      }
    }
    return result;
  }

  void cross_entropy(const Matrix& logits, const Matrix& targets) {
    const double cap = node_.number;
    Matrix& gradient = out_.results.emplace_back(zeros(logits.rows, logits.cols));
    std::vector<double> scores(node_.a);
    for (int64_t r = 0; r < logits.rows; ++r) {
      const int64_t target = targets.ints[r];
      if (target < 0) continue;
      double total = 0;
      for (int64_t c = 0; c < node_.a; ++c) {
        scores[c] = cap > 0 ? cap * std::tanh(logits(r, c) / cap) : logits(r, c);
        total += std::exp(scores[c]);
      }
      out_(r, 0) = std::log(total) - scores[target];
      for (int64_t c = 0; c < node_.a && node_.op == Op::cross_entropy; ++c) {
        const double slope = cap > 0 ? 1 - std::pow(scores[c] / cap, 2) : 1;
        gradient(r, c) =
            inputs_.loss_scale * (std::exp(scores[c]) / total - (c == target ? 1 : 0)) * slope;
      }
    }
  }

  // compile/ops.h says what this takes and gives.
  void odds_loss() {
    const Matrix &sums = *in_[1], &scores = *in_[2];
    out_.results = {*in_[0], zeros(out_.rows, 1)};
    for (int64_t r = 0; r < out_.rows; ++r) {
      const auto first = sums.floats.begin() + r * sums.cols;
      const double total = std::accumulate(first, first + sums.cols, 0.0);
      const double slope = node_.number > 0 ? 1 - std::pow(scores(r, 0) / node_.number, 2) : 1;
      out_(r, 0) = std::log(total) + kOddsShift;
      out_.results[0](r, in_[3]->ints[r]) -= total * slope;
      out_.results[1](r, 0) = inputs_.loss_scale / total;
    }
  }

  void attention() {
    const Matrix &q = *in_[0], &k = *in_[1], &v = *in_[2];
    const bool has_first_keys = in_.size() > 3 && !in_[3]->ints.empty();
    const int64_t size = node_.a, sharing = q.cols / k.cols, kv_heads = v.cols / size;
    const int64_t key_size = k.cols / kv_heads;
    const double scale = 1 / std::sqrt(static_cast<double>(key_size));
    const auto dot = [&](const Matrix& x, int64_t row, int64_t head, const Matrix& y, int64_t key) {
      const int64_t cols = y.cols / kv_heads;
      const double* first = &x.floats[row * x.cols + head * cols];
      return std::inner_product(first, first + cols,
                                &y.floats[key * y.cols + head / sharing * cols], 0.0);
    };
    out_.results = {zeros(q.rows, q.cols), zeros(k.rows, k.cols), zeros(v.rows, v.cols)};
    for (int64_t r = 0; r < q.rows; ++r) {
      const int64_t start = r - r % inputs_.length;
      const int64_t first = std::max(r - node_.b, start + (has_first_keys ? in_[3]->ints[r] : 0));
      for (int64_t head = 0; head < kv_heads * sharing; ++head) {
        const int64_t own = head * size, shared = head / sharing * size;
        const int64_t in_q = head * key_size, in_k = head / sharing * key_size;
        const auto odds = [&](int64_t key) { return std::exp(scale * dot(q, r, head, k, key)); };
        double total = 0;
        for (int64_t key = first; key <= r; ++key) total += odds(key);
        for (int64_t key = first; key <= r; ++key) {
          const double weight = odds(key) / total;
          for (int64_t c = 0; c < size; ++c) out_(r, own + c) += weight * v(key, shared + c);
        }
        if (node_.op == Op::attention) continue;

        const Matrix& d_out = *in_[has_first_keys ? 6 : 5];
        double expected = 0;
        for (int64_t c = own; c < own + size; ++c) expected += d_out(r, c) * out_(r, c);
        for (int64_t key = first; key <= r; ++key) {
          const double weight = odds(key) / total;
          const double d_score = scale * weight * (dot(d_out, r, head, v, key) - expected);
          for (int64_t c = 0; c < key_size; ++c) {
            out_.results[0](r, in_q + c) += d_score * k(key, in_k + c);
            out_.results[1](key, in_k + c) += d_score * q(r, in_q + c);
          }
          for (int64_t c = 0; c < size; ++c) {
            out_.results[2](key, shared + c) += weight * d_out(r, own + c);
          }
        }
      }
    }
  }

  const ir::Graph& graph_;
  const ir::Node& node_;
  const Evaluator::Inputs& inputs_;
  std::vector<const Matrix*> in_;
  Matrix out_;
};

}  // namespace

Evaluator::Evaluator(ir::Graph graph, Inputs inputs)
    : graph_(std::move(graph)),
      inputs_(std::move(inputs)),
      live_(graph_.live()),
      values_(graph_.size()) {
  for (ir::Id id = 0; id < graph_.size(); ++id) {
    if (!live_[id]) continue;
    std::vector<const Matrix*> operands;
    for (const ir::Id operand : graph_[id].in) operands.push_back(&values_[operand]);
    values_[id] = NodeValue(graph_, id, inputs_, std::move(operands)).run();
  }
}

std::vector<double> Evaluator::gradients() const {
  std::vector<double> all(inputs_.parameters.size());
  for (const ir::Id root : graph_.roots) {
    if (graph_[root].op != Op::accumulate) continue;
    const auto first = all.begin() + graph_[root].a;
    std::transform(values_[root].floats.begin(), values_[root].floats.end(), first, first,
                   std::plus{});
  }
  return all;
}

double Evaluator::slope(int64_t offset, std::span<const double> direction) const {
  constexpr double kDistance = 1e-8;  // so short that it hardly ever crosses a kink
  return (moved_mean(offset, direction, kDistance) - moved_mean(offset, direction, -kDistance)) /
         (2 * kDistance);
}

double Evaluator::moved_mean(int64_t offset, std::span<const double> direction,
                             double distance) const {
  Inputs inputs = inputs_;
  for (int64_t i = 0; i < std::ssize(direction); ++i) {
    inputs.parameters[offset + i] += distance * direction[i];
  }
  std::map<ir::Id, Matrix> moved;
  const auto value = [&](ir::Id id) { return moved.contains(id) ? &moved[id] : &values_[id]; };
  for (ir::Id id = 0; id < graph_.size(); ++id) {
    const ir::Node& node = graph_[id];
    if (!live_[id] || node.op == Op::detach || node.op == Op::scan_max) continue;
    bool moves = node.op == Op::parameter && node.a < offset + std::ssize(direction) &&
                 offset < node.a + std::ssize(values_[id].floats);
    std::vector<const Matrix*> operands;
    for (const ir::Id operand : node.in) {
      moves |= moved.contains(operand);
      operands.push_back(value(operand));
    }
    if (moves) moved[id] = NodeValue(graph_, id, inputs, std::move(operands)).run();
  }
  const std::vector<double>& losses = value(graph_.roots.front())->floats;
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

}  // namespace stoker::testing
