#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace stoker {

// How far a run has come. With the engine's tensors it is all that a resume needs: the data's
// position and every random number follow from the seed and the step.
struct RunState {
  int64_t step = 0;  // steps done
  int64_t skipped_steps = 0;
  double training_seconds = 0;
  std::vector<double> recent_losses;  // the oldest first
  std::vector<double> recent_grad_norms;
  int64_t steps_on_other_data = 0;  // those before a branch that changed the data
  // How many tokens the steps of a growing run had fewer than train.batch_tokens, in all.
  int64_t tokens_short = 0;
  int64_t tokens_short_on_other_data = 0;
  int64_t averaged_steps = 0;  // whose weights are in the mean so far

  int64_t tokens(int64_t batch_tokens) const { return step * batch_tokens - tokens_short; }
  int64_t tokens_on_this_data(int64_t batch_tokens) const {
    return tokens(batch_tokens) - (steps_on_other_data * batch_tokens - tokens_short_on_other_data);
  }
};

enum class CheckpointReason : uint8_t { periodic, stopping, finished, before_warmdown };

// Of `value` against the last `window` of `history`. Nothing until there are that many, or when
// they are all equal.
std::optional<double> z_score(double value, const std::vector<double>& history, int64_t window);

}  // namespace stoker
