#include "train/held_folder.h"

#include <sys/stat.h>

#include "core/error.h"

namespace stoker {
namespace {

FolderLock make_and_lock(const std::string& path) {
  make_folder(path);
  return {path, FolderLock::IfBusy::refuse};
}

std::pair<dev_t, ino_t> identity_of(const std::string& path) {
  struct stat status{};
  stat(path.c_str(), &status);  // zeros if it is gone
  return {status.st_dev, status.st_ino};
}

}  // namespace

HeldFolder::HeldFolder(std::string path)
    : path_(std::move(path)), lock_(make_and_lock(path_)), identity_(identity_of(path_)) {}

void HeldFolder::require_in_place() const {
  if (identity_of(path_) == identity_) return;
  fail_run(
      "{} was deleted or moved during the run, so the run has stopped. If it was moved, it resumes "
      "from its last checkpoint under its new name",
      path_);
}

}  // namespace stoker
