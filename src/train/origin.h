#pragma once

#include <memory>
#include <optional>
#include <string>

#include "formats/provenance.h"
#include "train/setup.h"

namespace stoker {

// What a launch takes from the model in --init or --from. Once the run has a checkpoint, its own
// files stand in for that model, which may have been deleted or trained further.
class Origin {
 public:
  // Either path may be empty. Throws InputError when the model lacks what is to be inherited.
  Origin(const std::string& init_path, const std::string& run_path, const StartOptions& options);

  const std::optional<StoredModel>& init() const { return init_; }
  const std::shared_ptr<const Checkpoint>& branch() const { return branch_; }

  // The one in --init, or else the run's own if it began from one; otherwise null.
  const StoredModel* model() const;
  bool has_begun() const { return own_.has_value(); }

  ConfigDefaults defaults() const;
  std::optional<Tokenizer> tokenizer() const;

  Config resolve(const Settings& settings, const ConfigDefaults& defaults) const;

  // Refuses what a branch cannot change, and warns of a recipe that is left behind.
  void review(const Settings& settings, const Config& config) const;

  // The tokenizer that the run has had so far, if it has begun on these very tokens.
  std::optional<Tokenizer> tokenizer_used_on(const Dataset& data) const;

 private:
  void load_own(const std::string& run_path, bool has_init);
  void load_init(const std::string& path, Inherit inherit);

  std::optional<StoredModel> own_;  // the newest weights of the run in --out
  Provenance provenance_;           // of those
  std::optional<StoredModel> init_;
  std::shared_ptr<const Checkpoint> branch_;
  std::optional<Config> recipe_;
  bool is_branch_ = false;
};

}  // namespace stoker
