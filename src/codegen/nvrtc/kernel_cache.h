#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "codegen/nvrtc/compiler.h"

namespace stoker::codegen {

// Compiled kernels on disk, a file for each key. Any number of threads and processes may share the
// folder, with no lock, and nothing that happens to it is an error.
class KernelCache {
 public:
  explicit KernelCache(std::string folder) : folder_(std::move(folder)) {}

  // Nothing if the entry is missing, unreadable or damaged.
  std::optional<KernelBinary> load(uint64_t key) const;

  // Says whether the entry was written.
  bool store(uint64_t key, const KernelBinary& binary) const;

  // If the entries take more than `most_bytes`, removes those that were used longest ago, until a
  // quarter of that is free. Other files stay.
  void prune(int64_t most_bytes = int64_t{512} << 20) const;

 private:
  std::string path_of(uint64_t key) const;

  std::string folder_;
};

}  // namespace stoker::codegen
