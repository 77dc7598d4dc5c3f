#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/machine.h"
#include "config/settings.h"
#include "data/dataset.h"
#include "formats/stored_model.h"
#include "runtime/check/kernel_choice.h"
#include "runtime/engine.h"
#include "runtime/throughput.h"

// From settings to an engine on a device.
namespace stoker {

class Checkpoint;
class JsonObject;

enum class Purpose : uint8_t { training, evaluation };

// Whether a run trains in FP8, if its kernels pass their check. In rising order.
enum class Fp8Use : uint8_t { no, if_faster, yes };
Fp8Use fp8_use(const Config& config, const std::optional<GpuCard>& card,
               const GpuBuild& build = planning_build());

// For a card, or without one the CPU, that has `free_bytes` of memory. It is in bf16 where only a
// timing can tell. Throws InputError for a precision that the device lacks.
PlanRequest plan_request(const Config& config, Purpose purpose, const std::optional<GpuCard>& card,
                         int64_t free_bytes, int32_t ranks = 1);

// The device that a config names, with its kernels chosen and checked, and the run planned. It
// has allocated nothing for the run.
struct PlannedDevice {
  PlannedDevice(const Config& config, Purpose purpose, Ranks& ranks = Ranks::alone(),
                bool conversations = false);

  std::unique_ptr<Device> device;
  int64_t free_bytes_at_start;
  const Target* target = nullptr;
  RunPlan plan;
  KernelFindings findings;
  bool chose_precision = false;  // train.precision=fastest could have taken FP8 or bf16
};

// A planned device with its engine.
class Runtime {
 public:
  // `conversations` is the data's has_conversations().
  Runtime(const Config& config, Purpose purpose, Ranks& ranks = Ranks::alone(),
          bool conversations = false);

  Engine& engine() { return engine_; }
  const RunPlan& plan() const { return engine_.plan(); }
  const Device& device() const { return *planned_.device; }
  const Target& target() const { return *planned_.target; }
  const Peaks& peaks() const { return peaks_; }  // of all the ranks together

  // What the start-up check found, and what train.precision=fastest took.
  void add_choice_facts(JsonObject& object) const;

  // How much of a GPU's memory has gone since its context was made; nothing on the CPU.
  std::optional<int64_t> bytes_taken() const;

 private:
  PlannedDevice planned_;
  Peaks peaks_;
  Engine engine_;
};

// Throws InputError when a tensor is missing, has another shape or is not finite.
void install_weights(Engine& engine, const StoredModel& model);

// Opens --data for a model that may have a tokenizer of its own: text is encoded with that, and
// shards that were made with another are refused. `text_vocab` is as in Dataset::open.
Dataset open_data(const std::string& path, const std::optional<Tokenizer>& model_tokenizer,
                  std::optional<int64_t> text_vocab = std::nullopt);

// What a new run takes from the model that it starts from. Each includes those before it.
enum class Inherit : uint8_t {
  weights,
  recipe,  // the settings of the run that trained them, in place of a preset
  state,   // the optimizer's state and the step: the new run is a branch
};

// By the flags --init, --from and --keep-recipe. Throws InputError when both paths are given.
Inherit inherit_by(const std::string& init, const std::string& from, bool keep_recipe);

struct StartOptions {
  Inherit inherit = Inherit::weights;
  bool force = false;           // start again in a folder that holds a run
  std::optional<GpuCard> card;  // what a preset sizes itself for, in place of train.device
  int32_t ranks = 1;            // each with such a card
};

// A config that follows its data and the weights it starts from.
struct RunInputs {
  Config config;
  Dataset data;
  std::optional<StoredModel> init;
  std::string init_path;  // as typed
  Settings given;
  bool force = false;
  std::shared_ptr<const Checkpoint> branch;  // the one that `init` is, for a branch
};

// Any path may be empty. A run in `run_path` that began from a model supplies that model's shape
// and tokenizer itself, if the model is not named again or has gone.
RunInputs open_inputs(const Settings& settings, const std::string& data_path,
                      const std::string& init_path, const std::string& run_path = "",
                      const StartOptions& options = {});

}  // namespace stoker
