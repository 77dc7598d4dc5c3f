#include "train/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "data/prefetcher.h"

namespace stoker {
namespace {

const auto kLaunch = std::chrono::steady_clock::now();

constexpr int64_t kPrefetchedBatches = 2;

// Whether `value` stands out from a full window of `history`, which it then joins.
bool is_spike(double value, double most_z, int64_t window, std::vector<double>& history,
              std::optional<double>& z) {
  z = z_score(value, history, window);
  history.push_back(value);
  history.erase(history.begin(), history.end() - std::min(window, std::ssize(history)));
  return most_z > 0 && z && *z > most_z;
}

}  // namespace

double seconds_since_launch() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - kLaunch).count();
}

Trainer::Trainer(Config config, Engine& engine, TrainerInputs inputs, RunState state)
    : config_(std::move(config)),
      engine_(&engine),
      inputs_(std::move(inputs)),
      state_(std::move(state)),
      saved_step_(state_.step) {}

Ending Trainer::run() {
  for (Observer* observer : inputs_.observers) observer->on_start(*this);
  if (progress() < 1) train_until_spent_or_stopped();
  if (progress() < 1) {
    checkpoint(CheckpointReason::stopping);
    rethrow_data_failure();
    return Ending::stopped;
  }
  for (Observer* observer : inputs_.observers) observer->on_trained(*this);
  checkpoint(CheckpointReason::finished);
  stop_asked_ = false;  // it came too late to save any step
  if (evaluate()) return Ending::done;
  rethrow_data_failure();
  return Ending::stopped;
}

void Trainer::train_until_spent_or_stopped() {
  const int64_t size = config_.train.step_sequences() * (config_.train.sequence_length + 1);
  const Allocation memory =
      engine_->device().allocate_host(kPrefetchedBatches * size * size_of(DType::i32));
  std::vector<Prefetcher::Buffer> buffers;
  for (int64_t i = 0; i < kPrefetchedBatches; ++i) {
    buffers.emplace_back(reinterpret_cast<int32_t*>(memory.get()) + i * size, size);
  }
  const int64_t first =
      state_.tokens_on_this_data(config_.train.batch_tokens) / config_.train.batch_tokens;
  Prefetcher prefetcher(
      buffers, [this, first](int64_t batch, auto rows) { inputs_.batches(first + batch, rows); });
  engine_->compile();

  lap_start_ = saved_at_ = now();
  std::span<const int32_t> batch;
  while (progress() < 1) {
    if (batch.empty()) read_data([&] { batch = prefetcher.acquire(); });
    if (stop_wanted() || (evaluation_due() && !evaluate()) || stop_wanted()) break;
    const bool rate_was_held = !in_warmdown();
    const StepRecord record = take_step(batch);
    if (place_in_batch() == 0) {
      batch = {};
      prefetcher.release();
    }
    for (Observer* observer : inputs_.observers) observer->on_step(*this, record);
    if (config_.checkpoint.before_warmdown && rate_was_held && in_warmdown()) {
      off_the_clock([this] {
        for (Observer* observer : inputs_.observers) {
          observer->on_checkpoint(*this, CheckpointReason::before_warmdown);
        }
      });
    }
    if (progress() < 1 && checkpoint_due()) checkpoint(CheckpointReason::periodic);
  }
  engine_->device().synchronize();
}

// In sequences.
int64_t Trainer::place_in_batch() const {
  const TrainConfig& train = config_.train;
  return state_.tokens_on_this_data(train.batch_tokens) % train.batch_tokens /
         train.sequence_length;
}

// A larger step waits until it fits what is left of the batch.
size_t Trainer::stage_due() const {
  const RunPlan& plan = engine_->plan();
  if (state_.step < config_.train.untimed_steps) return 0;
  const double grown = progress() < config_.train.growth ? progress() / config_.train.growth : 1;
  auto stage = static_cast<size_t>(grown * static_cast<double>(plan.earlier.size()));
  while (stage > 0 && place_in_batch() % plan.stage(stage).request.step_sequences != 0) --stage;
  return stage;
}

StepRecord Trainer::take_step(std::span<const int32_t> batch) {
  const TrainConfig& train = config_.train;
  engine_->enter_stage(stage_due());
  const int64_t sequences = engine_->stage().request.step_sequences;
  const int64_t row = train.sequence_length + 1, step_tokens = sequences * train.sequence_length;
  engine_->seed_draws(train.seed, state_.step);
  const GradientSummary summary =
      engine_->compute_gradients(batch.subspan(place_in_batch() * row, sequences * row));
  check_health(summary);

  StepRecord record{.loss = summary.loss, .grad_norm = summary.grad_norm};
  record.skipped = is_spike(summary.loss, train.skip_loss_z, train.spike_window,
                            state_.recent_losses, record.loss_z);
  record.skipped |= is_spike(summary.grad_norm, train.skip_gradient_z, train.spike_window,
                             state_.recent_grad_norms, record.grad_norm_z);

  const SchedulePoint point = schedule_point();
  if (record.skipped) {
    ++state_.skipped_steps;
  } else {
    engine_->update(update_settings(config_.optim, train.warmup, point,
                                    state_.step - state_.skipped_steps, summary.grad_norm));
  }
  record.lr = config_.optim.lr * rate_share(config_.optim, train.warmup, point);
  record.step = ++state_.step;
  state_.tokens_short += train.batch_tokens - step_tokens;
  record.tokens = tokens();

  // An update that is still running counts towards the next step, unless there is none.
  if (train.share_spent(state_.step, tokens()) >= 1) engine_->device().synchronize();
  const double seconds = end_lap();
  average_weights();
  record.step_ms = 1000 * seconds;
  record.seconds = state_.training_seconds;
  record.tokens_per_second = static_cast<double>(step_tokens) / seconds;
  if (const auto use = utilization(engine_->stage().flops, peaks(), record.tokens_per_second)) {
    record.mfu_percent = use->mfu_percent;
  }
  return record;
}

void Trainer::average_weights() {
  if (progress() <= 1 - config_.optim.average) {
    state_.averaged_steps = 0;
  } else {
    engine_->average(++state_.averaged_steps, progress() >= 1);
  }
}

void Trainer::check_health(const GradientSummary& summary) const {
  const bool finite = std::isfinite(summary.loss) && std::isfinite(summary.grad_norm);
  if (finite && summary.loss <= config_.train.max_loss) return;
  fail_run(
      "training diverged at step {}: the loss is {:.4g} and the gradient's norm {:.4g}{}; lower "
      "optim.lr or lengthen the warm-up",
      state_.step + 1, summary.loss, summary.grad_norm,
      finite ? fmt::format(" (train.max_loss is {})", config_.train.max_loss)
             : " (NaN or infinite)");
}

double Trainer::end_lap() {
  const double end = now();
  const double seconds = end - std::exchange(lap_start_, end);
  if (state_.step > config_.train.untimed_steps) state_.training_seconds += seconds;
  state_.training_seconds = engine_->ranks().leaders(state_.training_seconds);
  return seconds;
}

void Trainer::off_the_clock(const std::function<void()>& work) {
  engine_->device().synchronize();
  const double start = now();
  work();
  lap_start_ += now() - start;
}

double Trainer::progress() const {
  const TrainConfig& train = config_.train;
  const double by_clock = train.seconds > 0 ? state_.training_seconds / train.seconds : 0;
  return std::min(std::max(train.share_spent(state_.step, tokens()), by_clock), 1.0);
}

SchedulePoint Trainer::schedule_point() const {
  return {state_.step, progress(), config_.train.seconds > 0 ? 0 : config_.train.last_step()};
}

bool Trainer::in_warmdown() const {
  const OptimConfig& optim = config_.optim;
  if (optim.schedule != ScheduleKind::wsd && optim.schedule != ScheduleKind::trapezoid)
    return false;
  const OptimConfig fall_alone{.schedule = optim.schedule, .warmdown = optim.warmdown};
  return rate_share(fall_alone, 0, schedule_point()) < 1 ||
         progress() > 1 - std::max(optim.muon_warmdown, optim.table_warmdown);
}

std::optional<double> Trainer::tokens_per_second() const {
  if (state_.training_seconds <= 0) return std::nullopt;
  const TrainConfig& train = config_.train;
  const int64_t untimed = train.untimed_steps * (train.batch_tokens >> train.batch_doublings);
  return static_cast<double>(tokens() - untimed) / state_.training_seconds;
}

// Data that cannot be read leaves the weights sound, so it stops the run as a signal does.
void Trainer::read_data(const std::function<void()>& read) {
  try {
    read();
  } catch (const std::exception& failure) {
    data_failure_ = std::current_exception();
    data_failure_text_ = failure.what();
  }
}

// Every rank throws, whichever of them met the failure.
void Trainer::rethrow_data_failure() const {
  constexpr size_t kMessageBytes = 2048;
  std::vector<char> message(data_failure_text_.begin(), data_failure_text_.end());
  message.resize(kMessageBytes - 1);
  message.push_back('\0');
  const std::vector<char> all = engine_->ranks().gather(message);
  const auto first = std::ranges::find_if(all, [](char letter) { return letter != '\0'; });
  if (!data_failure_ && first == all.end()) return;
  if (config_.checkpoint.keep > 0 && state_.step > 0) {
    note("the run is saved after step {}; it can be resumed once the data is mended", state_.step);
  }
  if (data_failure_) std::rethrow_exception(data_failure_);
  fail_run("rank {}: {}", (first - all.begin()) / kMessageBytes, &*first);
}

bool Trainer::stop_wanted() {
  return engine_->ranks().any(stop_asked_ || data_failure_ ||
                              (inputs_.interrupted && inputs_.interrupted()));
}

bool Trainer::core_due() const {
  if (!inputs_.score_core) return false;
  const int64_t period = config_.eval.core_every_steps;
  return progress() >= 1 || (state_.step > 0 && period > 0 && state_.step % period == 0);
}

bool Trainer::evaluation_due() const {
  if (core_due()) return true;
  if (config_.eval.at_start && state_.step == state_.steps_on_other_data) return true;
  return state_.step > 0 && config_.eval.every_steps > 0 &&
         state_.step % config_.eval.every_steps == 0;
}

// False when it was interrupted.
bool Trainer::evaluate() {
  if (!inputs_.evaluate) return true;
  std::optional<Evaluation> result;
  const auto score = [&] {
    const auto interrupted = [this] { return stop_wanted(); };
    result = inputs_.evaluate(interrupted);
    if (!result || !core_due()) return;
    const std::optional<Figures> core = inputs_.score_core(interrupted);
    if (core) result->core = *core;
    if (!core) result.reset();
  };
  // Other ranks would be waiting inside the evaluation, and could not join a save.
  off_the_clock([&] { engine_->ranks().count() == 1 ? read_data(score) : score(); });
  if (!result) return false;
  if (!(result->loss <= config_.train.max_loss)) {
    fail_run("training diverged: the validation loss after step {} is {:.4g}; lower optim.lr",
             state_.step, result->loss);
  }
  const EvaluationRecord record{state_.step, tokens(), state_.training_seconds, *result};
  for (Observer* observer : inputs_.observers) observer->on_evaluation(*this, record);
  return true;
}

bool Trainer::checkpoint_due() const {
  const CheckpointConfig& when = config_.checkpoint;
  return (when.every_steps > 0 && state_.step % when.every_steps == 0) ||
         (when.every_seconds > 0 &&
          engine_->ranks().leaders(lap_start_ - saved_at_) >= when.every_seconds);
}

void Trainer::checkpoint(CheckpointReason reason) {
  if (config_.checkpoint.keep == 0 || saved_step_ == state_.step) return;
  for (Observer* observer : inputs_.observers) observer->on_checkpoint(*this, reason);
  saved_step_ = state_.step;
  saved_at_ = now();
}

}  // namespace stoker
