#include <numbers>

#include "backend/cpu/formats.h"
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

double slope_of_cap(double score, double cap) {
  return cap != 0 ? 1 - score * score / (cap * cap) : 1;
}

}  // namespace

void run(Context& cpu, const op::CrossEntropy& op) {
  constexpr int64_t kRowsPerTask = 8;
  const Matrix logits = widen(cpu, op.logits), row_loss = cpu(op.row_loss);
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
  if (op.gradient_scale != 0 && !op.fp8) put_in_place(cpu, d_logits, op.logits);
}

void run(Context& cpu, const op::OddsLoss& op) {
  // The odds were shifted in base 2, with f32's log2(e).
  constexpr double kShift = double{kOddsShift} * std::numbers::log2e_v<float> * std::numbers::ln2;
  const Tensor odds = cpu.tensor(op.odds);
  const Matrix sums = cpu(op.sums), scores = cpu(op.target_scores);
  const Matrix row_loss = cpu(op.row_loss), row_scales = cpu(op.row_scales);
  const auto* targets = cpu.address<int32_t>(op.targets);
  cpu.for_each_row(op.odds.rows, [&](int64_t r) {
    row_loss.data[r] = row_scales.data[r] = 0;
    if (targets[r] < 0) return;
    double total = 0;
    for (int64_t piece = 0; piece < sums.rows; ++piece) total += sums[piece][r];
    row_loss.data[r] = static_cast<float>(std::log(total) + kShift);
    row_scales.data[r] = static_cast<float>(op.gradient_scale / total);
    const auto hit =
        static_cast<float>((std::exp(-kShift) - total) * slope_of_cap(scores.data[r], op.cap));
    write_elements(&hit, 1, odds, r * odds.pitch() + targets[r]);
  });
}

}  // namespace stoker::cpu
