#pragma once

#include <string>
#include <vector>

#include "engine/ideas.h"

namespace stoker::testing {

inline const std::vector<std::string> kIdeas = {"ShiftedActivation", "HeadGate", "UNet",
                                                "HashedBigrams", "Lion"};

// Any other name leaves the model as it is.
inline void apply_idea(const std::string& name, ModelConfig& model, OptimConfig& optim) {
  if (name == "ShiftedActivation") model.definition = define<ShiftedActivation>;
  if (name == "HeadGate") model.definition = define<HeadGate>;
  if (name == "UNet") model.definition = define<UNet>;
  if (name == "HashedBigrams") model.definition = define<HashedBigrams>;
  if (name == "Lion") optim.grouping = lion_for_matrices;
}

}  // namespace stoker::testing
