#pragma once

#include <string>

#include "formats/stored_model.h"

// nanochat's checkpoints: model_STEP.pt, with meta_STEP.json beside it. Python reads and writes
// them, and never opens nanochat's pickled tokenizer.
namespace stoker::nanochat {

// Whether `path` is such a model file, or a folder that has one.
bool is_checkpoint(const std::string& path);

// A folder gives its latest step.
StoredModel load(const std::string& path);

// Returns the model file's path.
std::string save(const StoredModel& model, const std::string& folder);

}  // namespace stoker::nanochat
