#pragma once

#include <functional>
#include <optional>
#include <span>

#include "data/dataset.h"
#include "report/records.h"
#include "runtime/engine.h"

namespace stoker {

// Scores the split's full rows from its start, up to `most_tokens` (0: all) rounded up to a row.
// `token_bytes` is as in Dataset. Gives nothing if `interrupted` says so between two passes.
// The engine's ranks take turns at the passes, and all get the result. Each source of a mixture is
// scored so, and the result is their mean under the weights of the last stage.
std::optional<Evaluation> evaluate(Engine& engine, const Split& split,
                                   std::span<const int32_t> token_bytes, int64_t most_tokens,
                                   const std::function<bool()>& interrupted = {});

}  // namespace stoker
