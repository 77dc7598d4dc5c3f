#pragma once

#include <map>
#include <string>

#include "formats/huggingface/config.h"
#include "formats/stored_model.h"

namespace stoker::huggingface {

inline constexpr const char* kModelingName = "modeling_stoker.py";
inline constexpr const char* kTokenizationName = "tokenization_stoker.py";

// Every file of an export but the weights, by path within the folder. What the model was published
// with is kept wherever it still holds.
std::map<std::string, std::string> companions_of(const StoredModel& model,
                                                 const WrittenConfig& config, bool add_bos);

}  // namespace stoker::huggingface
