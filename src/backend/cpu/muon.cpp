#include <utility>

#include "backend/cpu/blas.h"
#include "backend/cpu/formats.h"
#include "backend/cpu/kernels.h"

namespace stoker::cpu {
namespace {

float frobenius_norm(Matrix x) {
  double squares = 0;
  for (int64_t r = 0; r < x.rows; ++r) squares += dot(x[r], x[r], x.cols);
  return static_cast<float>(std::sqrt(squares));
}

void scale(Matrix x, float factor) { set_scaled(x.data, factor, x.data, x.size()); }

// x = the Nesterov direction.
void look_ahead(Matrix gradient, Matrix momentum, const UpdateSettings& settings, Matrix x) {
  const float keep = settings.muon_momentum;
  const float take = (1 - keep) * settings.gradient_scale;
#pragma omp simd
  for (int64_t i = 0; i < x.size(); ++i) {
    momentum.data[i] = keep * momentum.data[i] + take * gradient.data[i];
    x.data[i] = keep * momentum.data[i] + take * gradient.data[i];
  }
}

// Every row gets the root mean square of their norms.
void balance_rows(Matrix x) {
  const float target = frobenius_norm(x) / std::sqrt(static_cast<float>(x.rows));
  for (int64_t r = 0; r < x.rows; ++r) {
    const float norm = std::sqrt(dot(x[r], x[r], x.cols));
    set_scaled(x[r], target / std::max(norm, kLeastMuonNorm), x[r], x.cols);
  }
}

// Drives the singular values of x towards 1. The result is in `x` or in `next`.
Matrix orthogonalize(Matrix x, Matrix next, Matrix gram, Matrix polynomial, int iterations) {
  const bool tall = x.rows > x.cols;
  for (int step = 0; step < iterations; ++step) {
    const auto [a, b, c] = kPolarExpress[step];
    multiply(tall ? MatmulLayout::tn : MatmulLayout::nt, x, x, gram);
    std::copy_n(gram.data, gram.size(), polynomial.data);
    multiply(MatmulLayout::nn, gram, gram, polynomial, static_cast<float>(b),
             static_cast<float>(c));
    for (int64_t i = 0; i < gram.rows; ++i) polynomial[i][i] += static_cast<float>(a);
    multiply(MatmulLayout::nn, tall ? x : polynomial, tall ? polynomial : x, next);
    std::swap(x, next);
  }
  return x;
}

// NorMuon: divides each row, or each column of a wide matrix, by its running RMS, and then gives
// x back its norm.
void equalize(Matrix x, float* variance, float beta2, float* factors) {
  const bool by_row = x.rows >= x.cols;
  const int64_t count = by_row ? x.rows : x.cols;
  const auto length = static_cast<float>(by_row ? x.cols : x.rows);
  float* squares = factors;
  std::fill_n(squares, count, 0.0F);
  for (int64_t r = 0; r < x.rows; ++r) {
    if (by_row) squares[r] = dot(x[r], x[r], x.cols);
    for (int64_t c = 0; !by_row && c < x.cols; ++c) squares[c] += x[r][c] * x[r][c];
  }

  float before = 0, after = 0;
  for (int64_t i = 0; i < count; ++i) {
    variance[i] = beta2 * variance[i] + (1 - beta2) * squares[i] / length;
    const float factor = 1 / std::sqrt(std::max(variance[i], 1e-10F));
    before += squares[i];
    after += squares[i] * factor * factor;
    factors[i] = factor;
  }
  set_scaled(factors, std::sqrt(before) / std::max(std::sqrt(after), 1e-10F), factors, count);

  for (int64_t r = 0; r < x.rows; ++r) {
    if (by_row) set_scaled(x[r], factors[r], x[r], x.cols);
    for (int64_t c = 0; !by_row && c < x.cols; ++c) x[r][c] *= factors[c];
  }
}

// Weights decay only where the update already shrinks them.
void descend_cautiously(Matrix weights, Matrix update, float rate, float decay) {
#pragma omp simd
  for (int64_t i = 0; i < weights.size(); ++i) {
    const float weight = weights.data[i], step = update.data[i];
    weights.data[i] = weight - rate * (step + (step * weight >= 0 ? decay * weight : 0));
  }
}

}  // namespace

void run(Context& cpu, const op::Muon& op) {
  const auto* settings = cpu.address<UpdateSettings>(op.settings);
  const Value shape = op.matrices.front().slice.master;
  const int64_t rows = shape.rows, cols = shape.cols, side = std::min(rows, cols);
  const ThreadScratch x = cpu.thread_scratch(rows, cols), next = cpu.thread_scratch(rows, cols);
  const ThreadScratch gram = cpu.thread_scratch(side, side);
  const ThreadScratch polynomial = cpu.thread_scratch(side, side);
  const ThreadScratch factors = cpu.thread_scratch(1, std::max(rows, cols));
  const float stretch = std::sqrt(static_cast<float>(rows) / static_cast<float>(side));
  cpu.for_each_task(std::ssize(op.matrices), [&](int64_t index) {
    const op::Muon::Matrix& matrix = op.matrices[index];
    look_ahead(cpu(matrix.slice.gradient), cpu(matrix.momentum), *settings, x.mine());
    if (op.rule.balance_rows) balance_rows(x.mine());
    // No singular value then exceeds 1.
    scale(x.mine(), 1 / (op.rule.norm_margin * frobenius_norm(x.mine()) + kLeastMuonNorm));
    const Matrix update =
        orthogonalize(x.mine(), next.mine(), gram.mine(), polynomial.mine(), op.rule.iterations);
    if (op.rule.fixed_norm) {
      scale(update,
            std::sqrt(static_cast<float>(side)) / std::max(frobenius_norm(update), kLeastMuonNorm));
    }
    equalize(update, cpu(matrix.variance).data, op.rule.beta2, factors.mine().data);
    descend_cautiously(cpu(matrix.slice.master), update,
                       op.rule.rate * stretch * settings->schedule, settings->muon_decay);
    if (const Value rounded = matrix.slice.weights) {
      write_elements(cpu(matrix.slice.master).data, rounded.size(), cpu.tensor(rounded), 0);
    }
  });
}

}  // namespace stoker::cpu
