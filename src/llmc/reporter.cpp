#include "llmc/reporter.h"

#include <cmath>
#include <cstdio>

#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/text.h"
#include "formats/llmc/tokenizer_file.h"
#include "infer/multiple_choice.h"
#include "infer/sampler.h"
#include "llmc/telemetry.h"
#include "train/signals.h"

namespace stoker::llmc {
namespace {

constexpr double kUnknownMfu = -100;  // as llm.c prints it

// A closed pipe does not end the run.
void print(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

bool is_due(const Trainer& trainer, int64_t period) {
  const int64_t step = trainer.state().step;
  return trainer.progress() >= 1 || (step > 0 && period > 0 && step % period == 0);
}

// Without the control characters that would steer a terminal.
std::string printable(std::string_view bytes) {
  std::string text = repair_utf8(bytes);
  std::erase_if(text, [](uint8_t c) { return (c < ' ' && c != '\n' && c != '\t') || c == 0x7F; });
  return text;
}

}  // namespace

Reporter::Reporter(const Flags& flags, std::optional<Tokenizer> tokenizer,
                   std::vector<Question> questions)
    : flags_(&flags), tokenizer_(std::move(tokenizer)), questions_(std::move(questions)) {
  if (flags.folder.empty()) return;
  const std::string path = join_path(flags.folder, "main.log");
  log_.open(path, flags.resume != 0 ? std::ios::app : std::ios::trunc);
  if (!log_) fail_input("cannot write {}; pick another -o", path);
}

void Reporter::log(const std::string& line) {
  if (log_.is_open() && !(log_ << line << '\n' << std::flush)) {
    fail_run("cannot write to main.log in {}; is the disk full?", flags_->folder);
  }
}

void Reporter::on_step(Trainer& trainer, const StepRecord& record) {
  ++steps_seen_;
  total_ms_ += record.step_ms;
  if (record.skipped) {
    print(fmt::format("skipping update due to loss z-score of {:f} and grad z-score of {:f}",
                      record.loss_z.value_or(NAN), record.grad_norm_z.value_or(NAN)));
  }
  print(fmt::format(
      "step {:4}/{} | loss {:7.6f} ({:+.2f}z)| norm {:6.4f} ({:+.2f}z)| lr {:.2e} | {:.2f} ms | "
      "{:.1f}% bf16 MFU | {:.0f} tok/s",
      record.step, trainer.config().train.last_step(), record.loss, record.loss_z.value_or(NAN),
      record.grad_norm, record.grad_norm_z.value_or(NAN), record.lr, record.step_ms,
      record.mfu_percent.value_or(kUnknownMfu), record.tokens_per_second));
  log(fmt::format("s:{} trl:{:.4f} lr:{:.6f} norm:{:.2f}", record.step - 1, record.loss, record.lr,
                  record.grad_norm));
  if (flags_->telemetry_every > 0 && record.step % flags_->telemetry_every == 0 &&
      trainer.engine().device().card()) {
    trainer.off_the_clock([] { print(gpu_telemetry()); });
  }
  // After a validation, the sample comes second.
  if (!is_due(trainer, trainer.config().eval.every_steps)) sample_if_due(trainer);
}

void Reporter::on_evaluation(Trainer& trainer, const EvaluationRecord& record) {
  print(fmt::format("val loss {:f}", record.result.loss));
  log(fmt::format("s:{} tel:{:.4f}", record.step, record.result.loss));
  if (!questions_.empty() && record.step > 0) {
    trainer.off_the_clock([&] { score_hellaswag(trainer); });
  }
  sample_if_due(trainer);
}

double Reporter::mean_step_ms() const {
  return steps_seen_ > 0 ? total_ms_ / static_cast<double>(steps_seen_) : 0;
}

void Reporter::score_hellaswag(Trainer& trainer) {
  const auto scores =
      score_questions(trainer.engine(), questions_, [] { return stop_signal() != 0; });
  if (!scores) return;
  print(fmt::format("HellaSwag: {}/{} = {:f}", scores->correct, scores->questions,
                    scores->accuracy()));
  log(fmt::format("s:{} eval:{:.4f}", trainer.state().step, scores->accuracy()));
}

void Reporter::sample_if_due(Trainer& trainer) const {
  if (flags_->sample_every == 0 || !is_due(trainer, flags_->sample_every)) return;
  try {
    trainer.off_the_clock(
        [&] { print(fmt::format("generating:\n---\n{}\n---", sample(trainer))); });
  } catch (const RunError& error) {
    note("warning: training goes on without a sample: {}", error.what());
  }
}

std::string Reporter::sample(Trainer& trainer) const {
  const ModelConfig& model = trainer.config().model;
  Sampler sampler(model, [&](const Parameter& parameter) {
    return trainer.engine().read(parameter.in(Region::master));
  });
  const int32_t start = std::min(tokenizer_ ? tokenizer_->bos() : kGpt2EndOfText,
                                 static_cast<int32_t>(model.vocab - 1));
  const SampleOptions options{.tokens = std::max<int64_t>(flags_->sample_length - 1, 0),
                              .temperature = 1};
  std::string text;
  for (const int32_t id : sampler.continue_tokens({&start, 1}, options).tokens) {
    text += tokenizer_ ? std::string(tokenizer_->token(id)) : fmt::format("{} ", id);
  }
  return printable(text);
}

}  // namespace stoker::llmc
