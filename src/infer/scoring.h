#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "config/settings.h"
#include "formats/stored_model.h"
#include "report/records.h"

// Scores of a stored model, as `stoker eval` gives them.
namespace stoker {

// A run folder at `model_path` is scored as its run scored it, unless `overrides` say otherwise.
Settings scoring_settings(const std::string& model_path, const std::vector<std::string>& overrides);

// On the validation part of a data folder or text, on a file of questions, and on nanochat's
// evaluation bundle. Any path may be empty.
Figures score(const StoredModel& model, const Settings& settings, const std::string& data_path,
              const std::string& hellaswag_path, const std::string& core_path = "");

// The loss of each token but the first, given those before it.
std::vector<float> token_losses(const StoredModel& model, const Settings& settings,
                                std::span<const int32_t> tokens);

}  // namespace stoker
