#pragma once

#include <functional>
#include <optional>
#include <span>

#include "formats/questions.h"
#include "report/records.h"
#include "runtime/engine.h"

namespace stoker {

// The sequence length at which no question is cut.
int64_t length_needed(std::span<const Question> questions);

// Picks the ending with the lowest mean loss a token. A question that is longer than the engine's
// sequences loses the start of its context. Gives nothing if `interrupted` says so between passes.
// The engine's ranks take turns at the passes, and all get the result.
std::optional<ChoiceScores> score_questions(Engine& engine, std::span<const Question> questions,
                                            const std::function<bool()>& interrupted = {});

// Throws InputError when an ending alone is longer than `length`, and warns when contexts are cut.
void check_questions_fit(std::span<const Question> questions, int64_t length);

}  // namespace stoker
