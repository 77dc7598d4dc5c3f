#include "data/prepare/listing.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/run_files.h"
#include "core/text.h"
#include "data/file_kinds.h"
#include "data/hub.h"
#include "data/manifest.h"
#include "data/prepare/own_files.h"
#include "data/prepare/saved_dataset.h"
#include "data/shard_names.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

using FileIdentity = std::pair<dev_t, ino_t>;

FileIdentity identify(const std::string& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  return {status.st_dev, status.st_ino};
}

// Lists what one argument stands for, each file once.
class Lister {
 public:
  Lister(const std::string& split, std::vector<Input>& inputs) : split_(split), inputs_(inputs) {}

  void add_match(const std::string& path, bool by_pattern) {
    if (is_folder(path)) {
      if (!by_pattern || !holds_results(path)) add_folder(path);
    } else if (by_pattern && is_regular_file(path)) {
      add_found(identify(parent_folder(path)), path, false);
    } else {
      inputs_.emplace_back(path, false);
    }
  }

 private:
  void add_found(FileIdentity folder, const std::string& path, bool in_folder) {
    if (!files_.emplace(folder, file_name(path)).second) return;
    Input input(path, in_folder);
    if (input.size() == 0) {
      // An empty text has no document, and may be a log that is about to begin.
      const std::string extension = extension_of(path);
      if (extension != ".parquet" && extension != ".arrow" && extension != ".feather") return;
    }
    if (is_own_log(path)) return note("skipping {}: it is a log of stoker's", path);
    if (!is_report(path)) inputs_.push_back(std::move(input));
  }

  void add_folder(const std::string& folder) {
    const FileIdentity identity = identify(folder);
    if (!folders_.insert(identity).second) return;  // links may lead round in a circle
    if (has_saved_splits(folder)) return add_split(folder);
    if (const auto files = saved_files(folder)) {
      for (const std::string& path : *files) add_found(identity, path, false);
      return;
    }
    const RunFiles run{folder};
    const bool holds_run = run.holds_run();
    const bool prepared = path_exists(join_path(folder, kManifestName));
    const bool nanogpt = path_exists(join_path(folder, "train.bin"));
    for (const std::string& name : list_folder(folder)) {
      if (name.starts_with('.') || name == kManifestName || name == kTokenizerName ||
          name == kPublishedName || name.ends_with(".partial") ||
          (prepared && shard_role(name) != ShardRole::none) || (nanogpt && name == "meta.pkl") ||
          (holds_run && run.owns(name))) {
        continue;
      }
      const std::string path = join_path(folder, name);
      if (is_folder(path)) {
        if (!holds_results(path)) add_folder(path);
      } else if (is_regular_file(path)) {
        add_found(identity, path, true);
      } else {
        note("skipping {}: it is a broken link or no ordinary file", path);
      }
    }
  }

  void add_split(const std::string& folder) {
    const std::optional<std::string> split = saved_split(folder, split_);
    if (!split) fail_input("{} has no split named {}; name one of its folders", folder, split_);
    add_folder(*split);
  }

  const std::string& split_;
  std::vector<Input>& inputs_;
  std::set<FileIdentity> folders_;
  std::set<std::pair<FileIdentity, std::string>> files_;  // by folder and name
};

}  // namespace

std::vector<Input> list_inputs(const std::vector<std::string>& paths, const std::string& split) {
  std::vector<Input> inputs;
  for (const std::string& pattern : paths) {
    if (is_hub_data(pattern)) fail_input("download {} with `stoker prepare` first", pattern);
    const auto matches = pattern == "-" ? std::vector{pattern} : expand_pattern(pattern);
    if (matches.empty()) fail_input("{} does not exist; check the path", pattern);
    const bool by_pattern =
        matches[0] != pattern && pattern.find_first_of("*?[{") != std::string::npos;
    Lister lister(split, inputs);
    for (const std::string& path : matches) lister.add_match(path, by_pattern);
  }
  return inputs;
}

std::vector<std::string> own_validation_splits(const std::vector<std::string>& paths) {
  std::vector<std::string> splits;
  for (const std::string& pattern : paths) {
    for (const std::string& path : expand_pattern(pattern)) {
      if (!has_saved_splits(path)) continue;
      if (const auto split = saved_split(path, "validation")) splits.push_back(*split);
    }
  }
  return splits;
}

std::vector<Input> token_files_alone(const std::vector<Input>& inputs) {
  std::vector<Input> files;
  for (const Input& input : inputs) {
    const std::string name = lower_case(file_name(input.path()));
    if (name.starts_with("readme") || name == "prepare.py") continue;
    if (!is_token_file(input.path())) return {};
    files.push_back({input.path(), false});
  }
  return files;
}

void drop_validation_files(std::vector<Input>& inputs, const std::vector<Input>& val_inputs) {
  std::set<FileIdentity> held_out;
  for (const Input& input : val_inputs) {
    if (input.size() >= 0) held_out.insert(identify(input.path()));
  }
  if (held_out.empty() || inputs.empty()) return;
  const auto is_held_out = [&](const Input& in) { return held_out.contains(identify(in.path())); };
  if (std::ranges::all_of(inputs, is_held_out)) {
    return note("warning: --val names all the input, so the scores will be of trained-on text");
  }
  if (const size_t count = std::erase_if(inputs, is_held_out); count > 0) {
    note("skipping {} file(s) for training, as --val names them too", count);
  }
}

std::string describe(const std::vector<Input>& inputs) {
  constexpr size_t kMostNames = 5;
  std::string text = inputs.empty() ? "no file" : inputs.front().name();
  for (size_t i = 1; i < std::min(inputs.size(), kMostNames); ++i) text += ", " + inputs[i].name();
  if (inputs.size() > kMostNames) text += fmt::format(" and {} more", inputs.size() - kMostNames);
  return text;
}

}  // namespace stoker
