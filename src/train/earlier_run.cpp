#include "train/earlier_run.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "core/error.h"
#include "core/log.h"
#include "data/dataset.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

std::string new_numbered_folder(const std::string& parent) {
  for (int64_t number = 1;; ++number) {
    std::string path = join_path(parent, std::to_string(number));
    if (path_exists(path)) continue;
    make_folder(path);
    return path;
  }
}

void move_into(const std::string& folder, const std::string& path) {
  const std::string target = join_path(folder, file_name(path));
  if (std::rename(path.c_str(), target.c_str()) == 0 || errno == ENOENT) return;
  fail_run("cannot move {} to {}: {}", path, folder, std::strerror(errno));
}

void copy_into(const std::string& folder, const std::string& path) {
  if (!is_regular_file(path)) return;
  write_file(join_path(folder, file_name(path)), MappedFile(path).bytes());
}

}  // namespace

// In this order, a kill at any point leaves either the earlier run, unfinished, or none.
void set_earlier_run_aside(const RunFiles& run, OldWeights weights) {
  const bool has_steps = is_regular_file(run.metrics()) && MappedFile(run.metrics()).size() > 0;
  if (!has_steps && !path_exists(run.model()) && run.checkpoints().empty()) return;
  const std::string kept = new_numbered_folder(run.earlier_runs_folder());
  copy_into(kept, run.config());
  move_into(kept, run.summary());
  for (const std::string& path : {run.model(), run.before_warmdown()}) {
    weights == OldWeights::keep ? move_into(kept, path) : remove_file(path);
  }
  for (const std::string& path : run.checkpoints()) remove_file(path);
  if (!is_data_folder(run.folder)) {
    move_into(kept, run.tokenizer());
    move_into(kept, join_path(run.folder, kPublishedName));
  }
  move_into(kept, run.tensorboard_folder());
  move_into(kept, run.wandb_folder());
  // metrics.jsonl stays, as it marks the folder as a run's; the caller empties it.
  copy_into(kept, run.metrics());
  if (weights == OldWeights::discard) {
    note("starting again: the earlier run's weights are deleted, and its records are in {}", kept);
  } else {
    note(
        "warning: {} has no checkpoint to resume from, so this run starts again; the earlier "
        "one's records are kept in {}",
        run.folder, kept);
  }
}

}  // namespace stoker
