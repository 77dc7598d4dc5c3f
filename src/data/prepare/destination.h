#pragma once

#include <optional>

#include "core/files.h"
#include "data/prepare/prepare.h"
#include "data/shards.h"

namespace stoker {

// The data folder that one `prepare` writes. It is locked, and keeps what it held until publish().
class Destination {
 public:
  // Refuses a folder with shards or a tokenizer that `prepare` did not write.
  explicit Destination(const PrepareOptions& options);

  // `split` is "train" or "val".
  ShardWriter writer(const char* split, int64_t vocab) const;

  void publish(const std::optional<Tokenizer>& tokenizer, ShardWriter& train,
               ShardWriter& val) const;

 private:
  const PrepareOptions& options_;
  FolderLock lock_;
};

}  // namespace stoker
