#include "llmc/checkpoints.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "train/checkpoint.h"
#include "train/setup.h"

namespace stoker::llmc {
namespace {

struct Paths {
  Paths(const std::string& folder, int64_t step)
      : model(join_path(folder, fmt::format("model_{:08}.bin", step))),
        state(join_path(folder, fmt::format("state_{:08}_00000.bin", step))),
        marker(join_path(folder, fmt::format("DONE_{:08}", step))) {}

  std::string model, state, marker;
};

std::map<std::string, StateTensor> state_by_name(const Engine& engine) {
  std::map<std::string, StateTensor> values;
  for (const StateTensor& tensor : engine.state()) values[tensor.name] = tensor;
  return values;
}

// The newest first.
std::vector<int64_t> marked_steps(const std::string& folder) {
  constexpr std::string_view kPrefix = "DONE_";
  std::vector<int64_t> steps;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with(kPrefix) && name.size() == kPrefix.size() + 8 &&
        name.find_first_not_of("0123456789", kPrefix.size()) == std::string::npos) {
      steps.insert(steps.begin(), std::stoll(name.substr(kPrefix.size())));
    }
  }
  return steps;
}

}  // namespace

std::optional<Checkpoint> newest_checkpoint(const std::string& folder) {
  const std::vector<int64_t> steps = marked_steps(folder);
  for (const int64_t step : steps) {
    const Paths paths(folder, step);
    try {
      return load_checkpoint(paths.model, paths.state);
    } catch (const InputError& error) {
      note("warning: {}", error.what());
    }
  }
  if (steps.empty()) return std::nullopt;
  fail_input("no checkpoint in {} can be resumed; start again without -y 1", folder);
}

void warn_of_earlier_checkpoints(const std::string& folder) {
  const std::vector<int64_t> steps = marked_steps(folder);
  if (steps.empty()) return;
  note(
      "warning: {} holds an earlier run's checkpoints, up to step {}. This run may overwrite them, "
      "and -y 1 takes the highest step of either; remove them or pick another -o",
      folder, steps.front());
}

void restore(const std::optional<Checkpoint>& checkpoint, Engine& engine) {
  if (checkpoint) install_weights(engine, checkpoint->weights);
  const std::map<std::string, StateTensor> state = state_by_name(engine);
  for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
    for (const auto& [prefix, moments] : {std::pair{kMoments[0], &Checkpoint::first_moments},
                                          {kMoments[1], &Checkpoint::second_moments}}) {
      const StateTensor& tensor = state.at(prefix + parameter.name);
      if (checkpoint) engine.write(tensor.value, ((*checkpoint).*moments).read(parameter));
      engine.distribute(tensor);
    }
  }
}

void assemble_all(Engine& engine, std::string_view prefix) {
  for (const StateTensor& tensor : engine.state()) {
    if (tensor.name.starts_with(prefix)) engine.assemble(tensor);
  }
}

void CheckpointFiles::on_checkpoint(Trainer& trainer, CheckpointReason /*reason*/) {
  if (trainer.config().checkpoint.keep == 0) return;
  trainer.off_the_clock([&] { write(trainer); });
  remove_expired(trainer.state().step);
}

void CheckpointFiles::write(Trainer& trainer) const {
  Engine& engine = trainer.engine();
  const int64_t step = trainer.state().step;
  const std::map<std::string, StateTensor> state = state_by_name(engine);
  std::string_view assembled;
  const auto reader = [&](const char* prefix) -> ReadTensor {
    return [&, prefix](const Parameter& parameter) {
      if (*prefix != '\0' && assembled != prefix) assemble_all(engine, assembled = prefix);
      std::vector<float> values = engine.read(state.at(prefix + parameter.name).value);
      require_finite(values, prefix + parameter.name, step);
      return values;
    };
  };
  fmt::print("Writing checkpoint at step {}\n", step);
  const Paths paths(flags_->folder, step);
  const ModelConfig& model = trainer.config().model;
  remove_file(paths.marker);  // an earlier run's would vouch for a mix of the two
  save_model(paths.model, model, engine.device().card() ? DType::bf16 : DType::f32, reader(""));
  save_state(paths.state, model, step, reader(kMoments[0]), reader(kMoments[1]), reader(""));
  write_file(paths.marker, "");
}

void CheckpointFiles::remove_expired(int64_t step) const {
  const int64_t expired = step - flags_->checkpoints_kept * flags_->checkpoint_every;
  const int64_t major = flags_->major_checkpoint_every;
  if (flags_->checkpoints_kept == 0 || expired <= 0 || (major > 0 && expired % major == 0)) return;
  const Paths paths(flags_->folder, expired);
  for (const std::string& path : {paths.marker, paths.model, paths.state}) remove_file(path);
}

}  // namespace stoker::llmc
