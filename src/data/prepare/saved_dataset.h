#pragma once

#include <optional>
#include <string>
#include <vector>

// The folders that `save_to_disk` of the Hugging Face `datasets` library writes.
namespace stoker {

// Whether the folder is a DatasetDict, which has a folder for each split.
bool has_saved_splits(const std::string& folder);

// The folder of a DatasetDict's "train" or "validation" split, if it has that.
std::optional<std::string> saved_split(const std::string& folder, const std::string& split);

// A Dataset's Arrow files in order, without the caches that `map` leaves beside them. Nothing for
// any other folder.
std::optional<std::vector<std::string>> saved_files(const std::string& folder);

}  // namespace stoker
