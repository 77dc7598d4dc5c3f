#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "formats/core_tasks.h"
#include "runtime/engine.h"

// Scores texts of any length with an engine's weights, between its steps. Texts of about one length
// share their passes, whatever the length of the engine's own sequences.
namespace stoker {

enum class AnswerScore : uint8_t {
  loss,
  rivals,  // how many tokens the model would sooner pick
};

// The most tokens that a model reads at once. Rotary positions reach past its context.
int64_t longest_text(const ModelConfig& model);

// For each candidate, the mean over its answer's tokens, or NaN if there are none. A text that is
// too long loses its start. Gives nothing if `interrupted` says so between passes. The engine's
// ranks take turns at the passes, and all get the result.
std::optional<std::vector<double>> score_answers(Engine& engine, const Target& target,
                                                 std::span<const Candidate* const> candidates,
                                                 AnswerScore score,
                                                 const std::function<bool()>& interrupted);

}  // namespace stoker
