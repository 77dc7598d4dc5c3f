#include "infer/evaluate.h"

#include <algorithm>
#include <numbers>

#include "core/arithmetic.h"
#include "core/progress.h"
#include "data/loader.h"

namespace stoker {

std::optional<Evaluation> evaluate(Engine& engine, const Split& split,
                                   std::span<const int32_t> token_bytes, int64_t most_tokens,
                                   const std::function<bool()>& interrupted) {
  const int64_t length = engine.plan().request.length;
  const int64_t pass_tokens = engine.plan().request.micro_batch * length;
  const Loader loader(split, length, RowOrder::sequential);
  Evaluation result{.tokens = loader.scored_targets()};
  if (most_tokens > 0) result.tokens = std::min(result.tokens, round_up(most_tokens, length));

  Progress progress("evaluating");
  double total_loss = 0;
  double text_loss = 0;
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
      const int32_t bytes = targets[i] < std::ssize(token_bytes) ? token_bytes[targets[i]] : 0;
      total_loss += losses[i];
      text_loss += bytes > 0 ? losses[i] : 0;
      result.bytes += bytes;
    }
    progress.update(static_cast<double>(first + count) / static_cast<double>(result.tokens));
  }
  const std::vector<double> totals =
      ranks.sum({total_loss, text_loss, static_cast<double>(result.bytes)});
  result.bytes = static_cast<int64_t>(totals[2]);
  result.loss = totals[0] / static_cast<double>(result.tokens);
  if (result.bytes > 0) {
    result.bits_per_byte = totals[1] / (std::numbers::ln2 * static_cast<double>(result.bytes));
  }
  return result;
}

}  // namespace stoker
