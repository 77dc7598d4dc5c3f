#include "data/prepare/saved_dataset.h"

#include <simdjson.h>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/files.h"

namespace stoker {

bool has_saved_splits(const std::string& folder) {
  return path_exists(join_path(folder, "dataset_dict.json"));
}

std::optional<std::string> saved_split(const std::string& folder, const std::string& split) {
  std::vector<std::string> names = {split};
  if (split == "validation") names = {split, "valid", "val", "dev"};
  for (const std::string& name : names) {
    if (is_folder(join_path(folder, name))) return join_path(folder, name);
  }
  return std::nullopt;
}

std::optional<std::vector<std::string>> saved_files(const std::string& folder) {
  const std::string state = join_path(folder, "state.json");
  if (!path_exists(state) || !path_exists(join_path(folder, "dataset_info.json"))) {
    return std::nullopt;
  }
  std::vector<std::string> paths;
  try {
    simdjson::dom::parser parser;
    const simdjson::dom::array files =
        parser.parse(read_text_file(state, 64 * kMiB))["_data_files"];
    for (const simdjson::dom::element file : files) {
      paths.push_back(join_path(folder, file["filename"].get_string().value()));
      if (is_regular_file(paths.back())) continue;
      fail_input("{} is missing, and {} lists it; copy the folder again", paths.back(), state);
    }
  } catch (const simdjson::simdjson_error& error) {
    fail_input("{} is damaged ({}); save the data set again", state, error.what());
  }
  return paths;
}

}  // namespace stoker
