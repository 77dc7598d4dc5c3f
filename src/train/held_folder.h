#pragma once

#include <sys/types.h>

#include <string>
#include <utility>

#include "core/files.h"
#include "train/trainer.h"

namespace stoker {

// A folder that this process alone writes to. A lock does not outlast `rm -r`, so as the first of a
// run's observers it also ends the run before that writes into a new folder of the same name.
class HeldFolder : public Observer {
 public:
  // Makes it if need be. Throws InputError when another process holds it.
  explicit HeldFolder(std::string path);

  // Throws RunError when the path no longer leads to the folder that was locked.
  void require_in_place() const;

  void on_start(Trainer& /*trainer*/) override { require_in_place(); }
  void on_step(Trainer& /*trainer*/, const StepRecord& /*record*/) override { require_in_place(); }
  void on_trained(Trainer& /*trainer*/) override { require_in_place(); }
  void on_checkpoint(Trainer& /*trainer*/, CheckpointReason /*reason*/) override {
    require_in_place();
  }

 private:
  std::string path_;
  FolderLock lock_;  // keeps the folder open, so that no other gets its inode
  std::pair<dev_t, ino_t> identity_;
};

}  // namespace stoker
