#include "train/setup.h"

#include <algorithm>
#include <set>

#include "backend/machine.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/provenance.h"
#include "ranks/launch.h"

namespace stoker {
namespace {

// Kernels' code, recorded launches and the libraries' own buffers lie outside the plan.
constexpr int64_t kUnplannedGpuBytes = 192 * kMiB;
constexpr int64_t kNcclBytes = kGiB;
// Other programs come and go, on a desktop above all.
constexpr int64_t kFreeShareKept = 32;

// A head over more tokens would be most of the work of so small a model.
constexpr int64_t kTinyTextVocab = 2048;

int64_t memory_allowed(double cap_gib, bool on_gpu, int64_t free_bytes) {
  int64_t allowed = free_bytes - free_bytes / kFreeShareKept;
  if (cap_gib > 0) allowed = std::min(allowed, static_cast<int64_t>(cap_gib * kGiB));
  if (on_gpu) allowed -= std::min(kUnplannedGpuBytes, allowed / 8);
  return std::max<int64_t>(allowed, 1);
}

void check_precision(Precision precision, const std::optional<GpuCard>& card) {
  if (!card && precision == Precision::bf16) {
    fail_input("train.precision: bf16 needs a GPU, and this is the CPU; leave it out or use fp32");
  }
  if (card && precision == Precision::fp32) {
    fail_input("train.precision: fp32 is for the CPU; leave it out, or set train.device=cpu");
  }
  if (card && precision == Precision::fp8 && !card->has_fp8()) {
    fail_input("train.precision: fp8 needs sm_89 or newer, and the {} is sm_{}; use bf16",
               card->name, card->architecture);
  }
}

// FP8 has been measured to win only with the Hopper kernels, which hide its casts, and at this
// width or more.
bool trains_in_fp8(const Config& config, const std::optional<GpuCard>& card) {
  constexpr int64_t kNarrowestWinner = 512;
  if (config.train.precision != Precision::fastest) return config.train.precision == Precision::fp8;
  return card && card->architecture == 90 && config.train.fuse &&
         config.model.width >= kNarrowestWinner &&
         std::ranges::count(this_build().architectures, "90a") > 0;
}

std::optional<Recompute> recompute_level(RecomputeChoice choice) {
  if (choice == RecomputeChoice::automatic) return std::nullopt;
  if (choice == RecomputeChoice::none) return Recompute::none;
  return choice == RecomputeChoice::layers ? Recompute::layers : Recompute::activations;
}

// Shards differ a little in size, so one rank may fit a pass that another does not.
RunPlan plan_for_all_ranks(PlanRequest request, const Target& target, Ranks& ranks) {
  RunPlan own = plan_run(request, target);
  if (ranks.count() == 1) return own;
  request.micro_batch = ranks.least(own.request.micro_batch);
  request.recompute = static_cast<Recompute>(
      ranks.most(static_cast<int64_t>(own.request.recompute.value_or(Recompute::none))));
  return plan_run(request, target);
}

bool same_tokens(const Tokenizer& a, const Tokenizer& b) {
  for (int32_t id = 0; id < std::min(a.vocab_size(), b.vocab_size()); ++id) {
    if (a.token(id) != b.token(id) && !(a.is_special(id) && b.is_special(id))) return false;
  }
  return true;
}

std::optional<StoredModel> load_init(const std::string& path, const std::string& runs_own) {
  if (path.empty()) return std::nullopt;
  try {
    return load_model(path);
  } catch (const InputError& error) {
    if (path != runs_own) throw;
    note("the run has begun, so it does without --init ({})", error.what());
    return std::nullopt;
  }
}

}  // namespace

PlanRequest plan_request(const Config& config, Purpose purpose, const std::optional<GpuCard>& card,
                         int64_t free_bytes, int32_t ranks) {
  if (card && ranks > 1) free_bytes -= kNcclBytes;
  const TrainConfig& train = config.train;
  check_precision(train.precision, card);
  const bool training = purpose == Purpose::training;
  return {
      .model = config.model,
      .optim = training ? std::optional(config.optim) : std::nullopt,
      .length = train.sequence_length,
      .step_sequences = train.step_sequences(),
      .micro_batch = train.micro_batch,
      .recompute = recompute_level(train.recompute),
      .memory_bytes = memory_allowed(train.memory_gib, card.has_value(), free_bytes),
      .fp8 = training && trains_in_fp8(config, card),
      .fp8_head = train.fp8_head,
      .fuse = train.fuse,
      .attention = train.attention,
      .deterministic = train.deterministic,
      .ranks = ranks,
      .zero = train.zero == 1,
  };
}

PlannedDevice::PlannedDevice(const Config& config, Purpose purpose, Ranks& ranks)
    : device(open_device(config.train.device, ranks)), free_bytes_at_start(device->free_bytes()) {
  const int64_t free_bytes = free_bytes_at_start / (device->card() ? 1 : ranks.place().local_count);
  PlanRequest request =
      plan_request(config, purpose, device->card(), ranks.least(free_bytes), ranks.count());
  request.rank = ranks.rank();
  request.fp8 = ranks.least(request.fp8 ? 1 : 0) == 1;  // their cards may differ
  target = &device->select_kernels(request.kernels());
  plan = plan_for_all_ranks(request, *target, ranks);
}

Runtime::Runtime(const Config& config, Purpose purpose, Ranks& ranks)
    : planned_(config, purpose, ranks),
      peaks_(purpose == Purpose::training ? peaks_of(*planned_.device) : Peaks{}),
      engine_(*planned_.device, std::move(planned_.plan), ranks) {
  peaks_.bf16_tflops *= ranks.count();
  peaks_.fp8_tflops *= ranks.count();
}

std::optional<int64_t> Runtime::bytes_taken() const {
  if (!device().card()) return std::nullopt;
  return planned_.free_bytes_at_start - device().free_bytes();
}

void install_weights(Engine& engine, const StoredModel& model) {
  std::set<std::string> used;
  for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
    const std::vector<float> values = model.read(parameter);
    if (!all_finite(values)) {
      fail_input("{}: '{}' holds NaN or infinity; use another model", model.source, parameter.name);
    }
    engine.write(parameter.in(Region::master), values);
    used.insert(parameter.name);
  }
  for (const auto& [name, tensor] : model.tensors) {
    if (used.contains(name)) continue;
    note("warning: this model has no place for {} of the tensors in {}, such as '{}'",
         model.tensors.size() - used.size(), model.source, name);
    break;
  }
}

Dataset open_data(const std::string& path, const std::optional<Tokenizer>& model_tokenizer,
                  std::optional<int64_t> text_vocab) {
  Dataset data = Dataset::open(path, model_tokenizer, text_vocab);
  if (!model_tokenizer) return data;
  if (!data.tokenizer) {
    data.tokenizer = model_tokenizer;
    data.token_bytes = model_tokenizer->byte_lengths();
  } else if (!same_tokens(*data.tokenizer, *model_tokenizer)) {
    fail_input(
        "{} was made with another tokenizer than the model's; give the raw text, or prepare it "
        "with --tokenizer and the model's tokenizer.json",
        path);
  }
  return data;
}

RunInputs open_inputs(const Settings& settings, const std::string& data_path,
                      const std::string& init_path, const std::string& run_path) {
  const std::string runs_init =
      run_path.empty() ? "" : Provenance::of_run({run_path}).value_or(Provenance{}).init;
  RunInputs inputs{
      .init = load_init(init_path, runs_init), .init_path = init_path, .given = settings};
  ConfigDefaults defaults;
  std::optional<Tokenizer> tokenizer;
  if (inputs.init) {
    defaults.model = inputs.init->config;
    tokenizer = inputs.init->tokenizer;
    if (!inputs.init->training_caveat.empty())
      note("{}: {}", init_path, inputs.init->training_caveat);
  } else if (!runs_init.empty()) {
    const QuietLog quiet;  // the resume says which of the run's files it takes
    const StoredModel own = load_model(run_path);
    defaults.model = own.config;
    tokenizer = own.tokenizer;
  }
  // Preparing text can take minutes, so mistakes in the settings are found first.
  inputs.config = settings.resolve(defaults);
  if (data_path.empty()) return inputs;

  std::optional<int64_t> text_vocab;
  if (inputs.config.preset == "tiny") text_vocab = kTinyTextVocab;
  if (settings.has("model.vocab") || defaults.model) text_vocab = inputs.config.model.vocab;
  inputs.data = open_data(data_path, tokenizer, text_vocab);
  if (inputs.data.tokenizer) defaults.vocab = inputs.data.tokenizer->vocab_size();
  inputs.config = settings.resolve(defaults);
  inputs.data.limit_ids(inputs.config.model.vocab);
  return inputs;
}

}  // namespace stoker
