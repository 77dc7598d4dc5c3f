#pragma once

#include <functional>
#include <optional>
#include <span>

#include "formats/core_tasks.h"
#include "report/records.h"
#include "runtime/engine.h"

namespace stoker {

// "core", and then each task's share of right answers as "core_NAME". CORE is the tasks' mean on a
// scale from 0 for guessing to 1. Gives nothing if `interrupted` says so.
std::optional<Figures> score_core(Engine& engine, const Target& target,
                                  std::span<const CoreTask> tasks,
                                  const std::function<bool()>& interrupted = {});

// Warns of questions that this model cannot read whole.
void check_core_fits(std::span<const CoreTask> tasks, const ModelConfig& model);

}  // namespace stoker
