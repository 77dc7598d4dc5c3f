#include "train/setup.h"

#include <algorithm>
#include <set>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/json_view.h"
#include "formats/vocabulary.h"
#include "model/captured.h"
#include "optim/captured_groups.h"
#include "ranks/launch.h"
#include "train/module_file.h"
#include "train/origin.h"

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

bool fastest_has_a_choice(const Config& config, const std::optional<GpuCard>& card) {
  // In a narrower model, FP8's casts cost more than its matmuls save.
  constexpr int64_t kNarrowestWinner = 512;
  return config.train.precision == Precision::fastest && card && card->has_fp8() &&
         config.model.width >= kNarrowestWinner;
}

std::optional<Recompute> recompute_level(RecomputeChoice choice) {
  if (choice == RecomputeChoice::automatic) return std::nullopt;
  if (choice == RecomputeChoice::none) return Recompute::none;
  return choice == RecomputeChoice::layers ? Recompute::layers : Recompute::activations;
}

// Figures that do not change from launch to launch, as free memory would.
void describe_device(const std::optional<GpuCard>& card, ConfigDefaults& defaults) {
  constexpr double kCpuTflops = 0.3, kUnknownCardTflops = 150;
  defaults.bf16_tflops = !card                   ? kCpuTflops
                         : card->bf16_tflops > 0 ? card->bf16_tflops
                                                 : kUnknownCardTflops;
  defaults.memory_bytes = card ? card->memory_bytes : 4 * kGiB;
}

void explain_missing_tables(const Settings& settings, const Config& config) {
  const ModelConfig& model = config.model;
  const bool are_named =
      (model.input_ngrams + model.value_ngrams).find_first_not_of('0') != std::string::npos;
  if (!are_named || model.ngram_rows > 0 || settings.has("model.ngram_rows")) return;
  note("the model has no n-gram tables{}; set model.ngram_rows to have them",
       config.preset == "frontier" ? ", as this run repeats its data or has no memory to spare"
                                   : "");
}

// The same shards must keep the meaning that they had when the run began.
void keep_runs_tokenizer(const Tokenizer& own, const std::string& data_path, Dataset& data) {
  if (!data.tokenizer) {
    note("warning: {} has lost its tokenizer, so the run keeps its own", data_path);
    data.token_bytes = own.byte_lengths();
  } else if (data.tokenizer->vocab_size() != own.vocab_size() ||
             !data.tokenizer->agrees_with(own)) {
    fail_input(
        "the tokenizer of {} has changed since this run began; put the run's tokenizer.json back "
        "there, or pick another --out",
        data_path);
  }
  data.tokenizer = own;
}

// Without its file, a captured model goes on as the graph that `start` holds.
void capture_if_named(const std::optional<ModelConfig>& start, Config& config) {
  if (!config.model.captured) return;
  if (!config.model.captured->is_traced()) return use_captured(capture_module_file(config), config);
  config.optim.grouping = captured_group;
  if (start && to_toml(*start) != to_toml(config.model)) {
    fail_input(
        "the model to start from is a stored graph, so model.* keys cannot change it; name its "
        "file too");
  }
}

}  // namespace

Fp8Use fp8_use(const Config& config, const std::optional<GpuCard>& card, const GpuBuild& build) {
  const TrainConfig& train = config.train;
  if (train.precision == Precision::fp8) return Fp8Use::yes;
  if (!fastest_has_a_choice(config, card) || train.fastest == FastestChoice::bf16)
    return Fp8Use::no;
  // With the Hopper kernels, which hide its casts, FP8 has been measured to win by far.
  const bool is_known_to_win = card->architecture == 90 && train.fuse &&
                               train.kernels == KernelChoice::automatic &&
                               std::ranges::count(build.architectures, "90a") > 0;
  if (is_known_to_win || train.fastest == FastestChoice::fp8) return Fp8Use::yes;
  return train.deterministic ? Fp8Use::no : Fp8Use::if_faster;
}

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
      .fp8 = training && fp8_use(config, card) == Fp8Use::yes,
      .fp8_head = train.fp8_head,
      .fuse = train.fuse,
      .attention = train.attention,
      .deterministic = train.deterministic,
      .ranks = ranks,
      .zero = train.zero == 1,
      .portable = train.kernels == KernelChoice::portable,
      .batch_doublings = train.batch_doublings,
      .window_doublings = train.window_doublings,
  };
}

PlannedDevice::PlannedDevice(const Config& config, Purpose purpose, Ranks& ranks,
                             bool conversations)
    : device(open_device(config.train.device, ranks)), free_bytes_at_start(device->free_bytes()) {
  const int64_t free_bytes = free_bytes_at_start / (device->card() ? 1 : ranks.place().local_count);
  PlanRequest request =
      plan_request(config, purpose, device->card(), ranks.least(free_bytes), ranks.count());
  request.rank = ranks.rank();
  request.conversations = conversations;
  const bool training = purpose == Purpose::training;
  const Fp8Use own = training ? fp8_use(config, device->card()) : Fp8Use::no;
  const auto use = static_cast<Fp8Use>(ranks.least(static_cast<int64_t>(own)));  // cards may differ
  request.fp8 = use == Fp8Use::yes;
  ChosenKernels chosen =
      choose_kernels(*device, request,
                     {.check = training && device->card() && config.train.check_kernels,
                      .time_fp8 = use == Fp8Use::if_faster},
                     ranks);
  target = chosen.target;
  plan = std::move(chosen.plan);
  findings = std::move(chosen.findings);
  chose_precision = fastest_has_a_choice(config, device->card());
}

Runtime::Runtime(const Config& config, Purpose purpose, Ranks& ranks, bool conversations)
    : planned_(config, purpose, ranks, conversations),
      peaks_(purpose == Purpose::training ? peaks_of(*planned_.device) : Peaks{}),
      engine_(*planned_.device, std::move(planned_.plan), ranks) {
  peaks_.bf16_tflops *= ranks.count();
  peaks_.fp8_tflops *= ranks.count();
}

void Runtime::add_choice_facts(JsonObject& object) const {
  if (planned_.chose_precision) object.add("fastest", plan().request.fp8 ? "fp8" : "bf16");
  if (!device().card()) return;
  const KernelFindings& findings = planned_.findings;
  object.add("fp8_speedup", findings.fp8_speedup)
      .add("kernel_check", JsonObject()
                               .add("status", findings.check)
                               .add("kernels", findings.kernels)
                               .add("seconds", findings.seconds)
                               .add("worst_share", findings.worst_share)
                               .add("fallbacks", findings.fallbacks));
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
  } else if (!data.tokenizer->agrees_with(*model_tokenizer)) {
    fail_input(
        "{} was made with another tokenizer than the model's; give the raw text, or prepare it "
        "with --tokenizer and the model's tokenizer.json",
        path);
  } else {
    data.tokenizer = joined_tokenizer(*data.tokenizer, *model_tokenizer);
  }
  return data;
}

Inherit inherit_by(const std::string& init, const std::string& from, bool keep_recipe) {
  if (from.empty()) return keep_recipe ? Inherit::recipe : Inherit::weights;
  if (!init.empty())
    fail_input("--init and --from both say where the run starts; keep one of them");
  return Inherit::state;
}

RunInputs open_inputs(const Settings& settings, const std::string& data_path,
                      const std::string& init_path, const std::string& run_path,
                      const StartOptions& options) {
  const Origin origin(init_path, run_path, options);
  RunInputs inputs{.init = origin.init(),
                   .init_path = init_path,
                   .given = settings,
                   .force = options.force,
                   .branch = origin.branch()};
  ConfigDefaults defaults = origin.defaults();
  // Preparing text can take minutes, so mistakes in the settings are found first.
  inputs.config = origin.resolve(settings, defaults);
  if (inputs.config.preset == "frontier") {
    describe_device(options.card ? options.card : card_of_device(inputs.config.train.device),
                    defaults);
    defaults.bf16_tflops *= options.ranks;
    inputs.config = origin.resolve(settings, defaults);
  }
  origin.review(settings, inputs.config);
  if (data_path.empty()) {
    explain_missing_tables(settings, inputs.config);
    capture_if_named(defaults.model, inputs.config);
    return inputs;
  }

  std::optional<int64_t> text_vocab;
  if (inputs.config.preset == "tiny") text_vocab = kTinyTextVocab;
  if (settings.has("model.vocab") || defaults.model) text_vocab = inputs.config.model.vocab;
  if (origin.model() != nullptr && !origin.tokenizer()) {
    refuse_text_without_tokenizer(*origin.model(), data_path);
  }
  inputs.data = open_data(data_path, origin.tokenizer(), text_vocab);
  if (inputs.init && defaults.model && !origin.has_begun() && !inputs.branch) {
    check_tokenizer_size(*inputs.init, inputs.data, data_path);
    make_room_for(inputs.data, inputs.config.model.vocab, *inputs.init);
    defaults.model->vocab = inputs.init->config.value().vocab;
  }
  if (const std::optional<Tokenizer> own = origin.tokenizer_used_on(inputs.data)) {
    keep_runs_tokenizer(*own, data_path, inputs.data);
  }
  if (inputs.data.tokenizer) defaults.vocab = inputs.data.tokenizer->vocab_size();
  defaults.data_tokens = inputs.data.train.tokens.size();
  inputs.config = origin.resolve(settings, defaults);
  explain_missing_tables(settings, inputs.config);
  inputs.data.limit_ids(inputs.config.model.vocab);
  capture_if_named(defaults.model, inputs.config);
  return inputs;
}

}  // namespace stoker
