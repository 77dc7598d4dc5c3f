#include "report/summary.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/build_id.h"
#include "core/version.h"
#include "report/plan_report.h"

namespace stoker {
namespace {

constexpr int64_t kSummaryFormat = 1;

// Each name with its decimals. Tools that read autoresearch's logs expect the first nine.
constexpr std::pair<const char*, int> kClosingBlock[] = {
    {"val_bpb", 6},     {"training_seconds", 3}, {"total_seconds", 3},     {"peak_vram_mb", 1},
    {"mfu_percent", 2}, {"total_tokens_M", 6},   {"num_steps", 0},         {"num_params_M", 6},
    {"depth", 0},       {"val_loss", 6},         {"tokens_per_second", 1}, {"mfu_dense_percent", 2},
    {"hfu_percent", 2}, {"cost_usd", 6},         {"hellaswag", 6},         {"core", 6}};

}  // namespace

Summary::Summary(const Config& config, Provenance provenance)
    : preset_(config.preset),
      dollars_per_hour_(config.train.dollars_per_hour),
      provenance_(std::move(provenance)),
      known_{{"depth", config.model.layers}} {}

void Summary::describe(const Runtime& runtime) {
  known_["num_params_M"] = static_cast<double>(runtime.plan().weights.parameters.count()) / 1e6;
  known_["peak_vram_mb"] = static_cast<double>(runtime.plan().peak_bytes()) / kMiB;
  facts_.add("device", runtime.device().name());
  if (const Peaks& peaks = runtime.peaks(); peaks.bf16_tflops > 0) {
    facts_.add("peak_bf16_tflops", peaks.bf16_tflops).add("peak_is_measured", peaks.measured);
  }
  add_plan_facts(runtime.plan(), runtime.target(), facts_);
  runtime.add_choice_facts(facts_);
}

void Summary::measure_memory(const Runtime& runtime) {
  const int64_t bytes = std::max(runtime.bytes_taken().value_or(0), runtime.plan().peak_bytes());
  known_["peak_vram_mb"] = static_cast<double>(bytes) / kMiB;
}

void Summary::end(double total_seconds) {
  known_["total_seconds"] = total_seconds;
  if (dollars_per_hour_ > 0) known_["cost_usd"] = dollars_per_hour_ * total_seconds / 3600;
}

void Summary::on_start(Trainer& trainer) { follow(trainer); }

void Summary::on_step(Trainer& trainer, const StepRecord& /*record*/) {
  if (!first_step_seconds_) first_step_seconds_ = trainer.now();
  known_.erase("val_loss");  // they were of earlier weights
  known_.erase("val_bpb");
  known_.erase("hellaswag");
  known_.erase("core");
  follow(trainer);
}

void Summary::on_evaluation(Trainer& /*trainer*/, const EvaluationRecord& record) {
  known_["val_loss"] = record.result.loss;
  if (record.result.bits_per_byte) known_["val_bpb"] = *record.result.bits_per_byte;
  if (record.result.hellaswag) known_["hellaswag"] = *record.result.hellaswag;
  if (const auto core = record.result.core.find("core")) known_["core"] = *core;
}

void Summary::follow(const Trainer& trainer) {
  const RunState& state = trainer.state();
  const auto steps = static_cast<double>(state.step);
  skipped_steps_ = state.skipped_steps;
  known_["num_steps"] = steps;
  known_["total_tokens_M"] = static_cast<double>(trainer.tokens()) / 1e6;
  known_["training_seconds"] = state.training_seconds;
  const std::optional<double> speed = trainer.tokens_per_second();
  if (!speed) return;
  known_["tokens_per_second"] = *speed;
  if (const auto use = utilization(trainer.engine().plan().flops, trainer.peaks(), *speed)) {
    known_["mfu_percent"] = use->mfu_percent;
    known_["mfu_dense_percent"] = use->mfu_dense_percent;
    known_["hfu_percent"] = use->hfu_percent;
  }
}

Figures Summary::figures() const {
  Figures figures;
  for (const auto& [name, decimals] : kClosingBlock) {
    if (known_.contains(name)) figures.add(name, known_.at(name), decimals);
  }
  return figures;
}

std::string Summary::json(const std::string& status, const std::string& error) const {
  JsonObject object;
  object.add("status", status);
  if (!error.empty()) object.add("error", error.substr(0, error.find('\n')));
  object.add_all(figures().json())
      .add("first_step_seconds", first_step_seconds_)
      .add("skipped_steps", skipped_steps_)
      .add("format", kSummaryFormat)
      .add("version", version())
      .add("build", build_id())
      .add("preset", preset_)
      .add("model_hash", provenance_.model_hash)
      .add("data_hash", provenance_.data_hash);
  if (!provenance_.init.empty()) {
    object.add("init", provenance_.init).add("init_hash", provenance_.init_hash);
  }
  if (provenance_.branch_step > 0) object.add("branch_step", provenance_.branch_step);
  return object.add_all(facts_).lines();
}

Figures closing_figures(const JsonView& summary) {
  Figures figures;
  for (const auto& [name, decimals] : kClosingBlock) {
    figures.add(name, summary[name].number(), decimals);
  }
  return figures;
}

}  // namespace stoker
