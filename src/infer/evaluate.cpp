#include "infer/evaluate.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/token_marks.h"
#include "data/loader.h"

namespace stoker {
namespace {

// One set of weights serves the whole run, so that its scores can be compared with each other.
std::optional<Evaluation> evaluate_sources(Engine& engine, const Split& split,
                                           std::span<const int32_t> token_bytes,
                                           int64_t most_tokens,
                                           const std::function<bool()>& interrupted) {
  const Mixture& mixture = *split.mixture;
  Evaluation whole;
  std::vector<double> weights;
  for (size_t i = 0; i < mixture.sources.size(); ++i) {
    if (mixture.sources[i].tokens == 0) continue;
    const auto own = evaluate(engine, split.source(i), token_bytes, most_tokens, interrupted);
    if (!own) return std::nullopt;
    whole.sources.push_back({mixture.sources[i].name, own->loss, own->bits_per_byte});
    whole.tokens += own->tokens;
    whole.bytes += own->bytes;
    weights.push_back(mixture.stages.back().shares[i]);
  }
  if (std::ranges::max(weights) == 0) std::ranges::fill(weights, 1);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  double bits_per_byte = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    whole.loss += weights[i] / total * whole.sources[i].loss;
    bits_per_byte += weights[i] / total * whole.sources[i].bits_per_byte.value_or(NAN);
  }
  if (!std::isnan(bits_per_byte)) whole.bits_per_byte = bits_per_byte;
  return whole;
}

}  // namespace

std::optional<Evaluation> evaluate(Engine& engine, const Split& split,
                                   std::span<const int32_t> token_bytes, int64_t most_tokens,
                                   const std::function<bool()>& interrupted) {
  if (split.mixture) return evaluate_sources(engine, split, token_bytes, most_tokens, interrupted);
  if (split.tokens.has_conversations() && !engine.plan().request.conversations) {
    fail_input("the data holds conversations; make its Runtime with `conversations` set");
  }
  const int64_t length = engine.plan().request.length;
  const int64_t pass_tokens = engine.plan().request.micro_batch * length;
  const Loader loader(split, length, RowOrder::sequential);
  Evaluation result{.tokens = loader.scored_targets()};
  if (most_tokens > 0) result.tokens = std::min(result.tokens, round_up(most_tokens, length));

  Progress progress("evaluating");
  double total_loss = 0;
  double text_loss = 0;
  double scored = 0;
  std::vector<int32_t> inputs, targets;
  Ranks& ranks = engine.ranks();
  for (int64_t round = 0; round < result.tokens; round += ranks.count() * pass_tokens) {
    if (interrupted && interrupted()) return std::nullopt;
    const int64_t first = round + ranks.rank() * pass_tokens;
    if (first >= result.tokens) break;
    const int64_t count = std::min(pass_tokens, result.tokens - first);
    inputs.resize(round_up(count, length));
    targets.resize(inputs.size());
    loader.read_batch(first / length, inputs, targets);
    const std::vector<float> losses = engine.row_losses(inputs, targets);
    for (int64_t i = 0; i < count; ++i) {
      if (!is_scored(targets[i])) continue;
      const int32_t bytes = targets[i] < std::ssize(token_bytes) ? token_bytes[targets[i]] : 0;
      ++scored;
      total_loss += losses[i];
      text_loss += bytes > 0 ? losses[i] : 0;
      result.bytes += bytes;
    }
    progress.update(static_cast<double>(first + count) / static_cast<double>(result.tokens));
  }
  const std::vector<double> totals =
      ranks.sum({total_loss, text_loss, static_cast<double>(result.bytes), scored});
  result.tokens = static_cast<int64_t>(totals[3]);
  result.bytes = static_cast<int64_t>(totals[2]);
  result.loss = totals[0] / static_cast<double>(result.tokens);
  if (result.bytes > 0) {
    result.bits_per_byte = totals[1] / (std::numbers::ln2 * static_cast<double>(result.bytes));
  }
  return result;
}

}  // namespace stoker
