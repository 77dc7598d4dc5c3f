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
};

enum class CheckpointReason : uint8_t { periodic, stopping, finished, before_warmdown };

// Of `value` against the last `window` of `history`. Nothing until there are that many, or when
// they are all equal.
std::optional<double> z_score(double value, const std::vector<double>& history, int64_t window);

}  // namespace stoker
