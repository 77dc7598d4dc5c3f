#include "train/upload_markers.h"

#include <algorithm>

#include "core/files.h"

namespace stoker {
namespace {

constexpr const char* kBegun = ".sagemaker-uploading";
constexpr const char* kComplete = ".sagemaker-uploaded";

}  // namespace

bool is_upload_marker(std::string_view name) {
  return name.ends_with(kBegun) || name.ends_with(kComplete);
}

std::vector<std::string> checkpoints_to_remove(const std::vector<std::string>& newest_first,
                                               int64_t keep) {
  std::vector<std::string> spent;
  const bool any_uploaded = std::ranges::any_of(
      newest_first, [](const std::string& path) { return path_exists(path + kComplete); });
  bool newer_is_uploading = false;
  bool newer_is_safe = false;
  for (int64_t i = 0; i < std::ssize(newest_first); ++i) {
    const std::string& path = newest_first[i];
    const bool uploaded = path_exists(path + kComplete);
    const bool uploading = !uploaded && path_exists(path + kBegun);
    // Until the first upload ends, the safe one came from S3 with the job, and has no marker.
    const bool safe = any_uploaded ? uploaded : newer_is_uploading && !uploading;
    if (i >= keep && !uploading && (newer_is_safe || !safe)) spent.push_back(path);
    newer_is_uploading |= uploading;
    newer_is_safe |= safe;
  }
  return spent;
}

}  // namespace stoker
