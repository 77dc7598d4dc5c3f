#include "backend/cpu/fp8.h"
#include "backend/cpu/kernels.h"

namespace stoker::cpu {
namespace {

// One row's loss. `d_logits` may be null or `logits` itself; `scratch` has two rows.
float cross_entropy(const op::CrossEntropy& op, const float* logits, int64_t target,
                    float* d_logits, Matrix scratch) {
  const int64_t vocab = op.vocab;
  const float inverse_cap = op.cap != 0 ? 1 / op.cap : 0;
  const float* scores = logits;
  if (const float cap = op.cap; cap != 0) {
    float* capped = scratch[0];
#pragma omp simd
    for (int64_t c = 0; c < vocab; ++c) capped[c] = cap * fast_tanh(logits[c] * inverse_cap);
    scores = capped;
  }

  const float most = largest(scores, vocab);
  float* odds = scratch[1];
#pragma omp simd
  for (int64_t c = 0; c < vocab; ++c) odds[c] = fast_exp(scores[c] - most);
  const float total = sum(odds, vocab);
  const float loss = std::log(total) + (most - scores[target]);
  if (d_logits == nullptr) return loss;

  // (probability - one-hot) * the cap's derivative, which is 1 - tanh^2
  odds[target] -= total;
  const float scale = op.gradient_scale / total;
#pragma omp simd
  for (int64_t c = 0; c < vocab; ++c) {
    const float tanh = scores[c] * inverse_cap;
    d_logits[c] = scale * odds[c] * (1 - tanh * tanh);
  }
  return loss;
}

double capped(double logit, double cap) { return cap != 0 ? cap * std::tanh(logit / cap) : logit; }
double slope_of_cap(double score, double cap) {
  return cap != 0 ? 1 - score * score / (cap * cap) : 1;
}

}  // namespace

void run(Context& cpu, const op::CrossEntropy& op) {
  constexpr int64_t kRowsPerTask = 8;
  const Matrix logits = cpu(op.logits), row_loss = cpu(op.row_loss);
  const auto* targets = cpu.address<int32_t>(op.targets);
  const Matrix d_logits = op.fp8 ? cpu.scratch(logits.rows, logits.cols) : logits;
  const ThreadScratch scratch = cpu.thread_scratch(2, logits.cols);
  cpu.for_each_range(logits.rows, kRowsPerTask, [&](int64_t first, int64_t count) {
    for (int64_t r = first; r < first + count; ++r) {
      float* d_row = op.gradient_scale != 0 ? d_logits[r] : nullptr;
      const bool counts = targets[r] >= 0;
      row_loss.data[r] =
          counts ? cross_entropy(op, logits[r], targets[r], d_row, scratch.mine()) : 0;
      if (d_row != nullptr) std::fill(d_row + (counts ? op.vocab : 0), d_row + logits.cols, 0.0F);
    }
  });
  quantize(cpu, d_logits, op.fp8);
}

void run(Context& cpu, const op::TargetScores& op) {
  const Matrix x = cpu(op.x), weight = cpu(op.weight), scores = cpu(op.scores);
  const auto* targets = cpu.address<int32_t>(op.targets);
  cpu.for_each_row(x.rows, [&](int64_t r) {
    const float logit = targets[r] < 0 ? 0 : dot(x[r], weight[targets[r]], x.cols);
    scores.data[r] = static_cast<float>(capped(logit, op.cap));
  });
}

void turn_into_odds(Context& cpu, const op::SoftmaxOdds& odds, Matrix logits) {
  const Matrix target_scores = cpu(odds.target_scores), sums = cpu(odds.sums);
  cpu.for_each_row(sums ? logits.rows : 0, [&](int64_t r) {
    for (int64_t piece = 0; piece < sums.rows; ++piece) sums[piece][r] = 0;
    for (int64_t c = 0; c < odds.vocab; ++c) {
      const double score = capped(logits[r][c], odds.cap);
      const double power = score - target_scores.data[r] - kOddsShift;
      const double value = std::exp(std::min<double>(power, kLargestLogOdds));
      sums[c / kOddsPerSum][r] += static_cast<float>(value);
      logits[r][c] = static_cast<float>(value * slope_of_cap(score, odds.cap));
    }
    std::fill(logits[r] + odds.vocab, logits[r] + logits.cols, 0.0F);
  });
}

void run(Context& cpu, const op::OddsLoss& op) {
  const Matrix odds = cpu(op.odds), sums = cpu(op.sums), scores = cpu(op.target_scores);
  const Matrix row_loss = cpu(op.row_loss), row_scales = cpu(op.row_scales);
  const auto* targets = cpu.address<int32_t>(op.targets);
  cpu.for_each_row(odds.rows, [&](int64_t r) {
    row_loss.data[r] = row_scales.data[r] = 0;
    if (targets[r] < 0) return;
    double total = 0;
    for (int64_t piece = 0; piece < sums.rows; ++piece) total += sums[piece][r];
    row_loss.data[r] = static_cast<float>(std::log(total) + kOddsShift);
    row_scales.data[r] = static_cast<float>(op.gradient_scale / total);
    odds[r][targets[r]] = static_cast<float>((std::exp(double{-kOddsShift}) - total) *
                                             slope_of_cap(scores.data[r], op.cap));
  });
}

void run(Context& cpu, const op::ScaleRows& op) {
  const Matrix x = cpu(op.x), scales = cpu(op.scales), out = cpu(op.out);
  cpu.for_each_row(x.rows, [&](int64_t r) { set_scaled(out[r], scales.data[r], x[r], x.cols); });
}

}  // namespace stoker::cpu
