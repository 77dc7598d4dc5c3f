#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// SageMaker copies a run's folder to S3 in the background, and deletes there what is deleted here.
// It puts an empty marker beside a file when the copy begins, and another when it is complete.
namespace stoker {

bool is_upload_marker(std::string_view name);

// The checkpoints after the first `keep`, less those that are being uploaded and the one that a
// job would resume from if its machine vanished now.
std::vector<std::string> checkpoints_to_remove(const std::vector<std::string>& newest_first,
                                               int64_t keep);

}  // namespace stoker
