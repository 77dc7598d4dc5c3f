#pragma once

#include <future>
#include <optional>
#include <string>

#include "config/settings.h"
#include "core/run_files.h"
#include "formats/provenance.h"
#include "formats/stored_model.h"
#include "runtime/engine.h"
#include "train/run_state.h"

// A checkpoint is a sealed safetensors file: Engine::state() by name, and the rest as metadata.
namespace stoker {

// What a checkpoint holds beside its tensors.
struct CheckpointNotes {
  Config config;
  RunState state;
  Provenance provenance;
  double total_seconds = 0;  // of every launch so far

  // How the steps were run, for a deterministic run to go on in the same way.
  std::string device;
  int64_t micro_batch = 0;
  std::string recompute;

  std::string build;                 // empty if it was not recorded
  std::optional<std::string> given;  // Settings::toml() of the launch; absent likewise
};

// Keeps a diverged run's tensors out of its files, by throwing RunError.
void require_finite(std::span<const float> values, const std::string& name, int64_t step);

class Checkpoint {
 public:
  static constexpr int64_t kVersion = 1;

  // The run's newest sound one. Each damaged one on the way is reported and renamed to *.damaged.
  static std::optional<Checkpoint> newest(const RunFiles& run);

  // The run's config, unchecked; nothing for a safetensors file that is no checkpoint.
  static std::optional<Config> config_in(const std::string& path);

  // Likewise what its user had set, if that was recorded.
  static std::optional<Settings> given_in(const std::string& path);

  // Both give nothing for a damaged file, and throw InputError for a sound one that cannot be used.
  // `bytes` must outlive the result.
  static std::optional<Checkpoint> open(const std::string& path);
  static std::optional<Checkpoint> parse(std::string_view bytes, const std::string& path);

  const std::string& path() const { return path_; }
  const CheckpointNotes& notes() const { return notes_; }

  // A run goes on in the precision that `fastest` took for it, unless `now` names another.
  FastestChoice fastest_on_resume(const TrainConfig& now) const;

  void restore(Engine& engine) const;

 private:
  std::string path_;
  std::optional<MappedFile> file_;
  SafetensorsIndex index_;
  CheckpointNotes notes_;
};

// Writes a run's checkpoints, and removes all but the newest checkpoint.keep.
class CheckpointWriter {
 public:
  CheckpointWriter(RunFiles run, Engine& engine, std::optional<Tokenizer> tokenizer);

  // Returns when the file is on disk.
  void write(const CheckpointNotes& notes);

  // The same, for one that is kept apart from those that replace each other.
  void write_as(const std::string& path, const CheckpointNotes& notes);

  // Returns when the state has been copied to the host; another thread writes the file, after it
  // has called `first`.
  void write_in_background(const CheckpointNotes& notes, std::function<void()> first);

  // Both throw what the other thread threw: one if it has ended, and the other when it does.
  void check();
  void wait();

 private:
  bool take_snapshot();
  void write_file(const std::string& path, const CheckpointNotes& notes,
                  const TensorSource& source) const;

  RunFiles run_;
  Engine* engine_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<StateTensor> tensors_;
  std::vector<int64_t> offsets_;  // of each in the snapshot, in floats, and then the end
  Allocation snapshot_;
  std::future<void> pending_;  // last, as its destructor waits for the thread
};

}  // namespace stoker
