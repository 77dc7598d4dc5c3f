#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/files.h"

namespace stoker {

// Where things lie in a run's folder.
struct RunFiles {
  std::string folder;

  std::string config() const { return join_path(folder, "config.toml"); }
  std::string metrics() const { return join_path(folder, "metrics.jsonl"); }
  std::string summary() const { return join_path(folder, "summary.json"); }
  std::string model() const { return join_path(folder, "model.safetensors"); }
  std::string tokenizer() const { return join_path(folder, "tokenizer.json"); }
  std::string original_config() const { return join_path(folder, "config.original.toml"); }
  std::string tensorboard_folder() const { return join_path(folder, "tensorboard"); }
  std::string wandb_folder() const { return join_path(folder, "wandb"); }
  std::string earlier_runs_folder() const { return join_path(folder, "earlier_runs"); }
  std::string before_warmdown() const { return join_path(folder, "before_warmdown.safetensors"); }
  std::string checkpoint_folder() const { return join_path(folder, "checkpoints"); }
  std::string checkpoint(int64_t step) const;

  // Those that exist, the newest first.
  std::vector<std::string> checkpoints(int64_t after_step = -1) const;

  // Whether a run was launched here, even one that failed before its first step.
  bool holds_run() const;

  // Whether a run writes a file or folder of that name in its folder.
  bool owns(const std::string& name) const;
};

// Tells a run's summary.json from another program's.
bool is_run_summary(std::string_view file);

}  // namespace stoker
