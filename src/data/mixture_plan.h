#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/mixture.h"

namespace stoker {

// A mixture as the user wrote it. The sources are in the order of their names.
struct MixturePlan {
  std::vector<std::string> names;
  std::vector<std::string> paths;
  std::vector<Stage> stages;
};

// The plan that --data gives as web:0.7,code:0.3, as a .toml file, or as a folder with a
// mixture.toml. Nothing for any other data.
std::optional<MixturePlan> find_mixture_plan(const std::string& data);

// Paths in `text` are relative to the folder of the file `path`.
MixturePlan parse_mixture_file(std::string_view text, const std::string& path);

}  // namespace stoker
