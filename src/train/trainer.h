#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "config/config.h"
#include "optim/schedule.h"
#include "report/records.h"
#include "runtime/engine.h"
#include "runtime/throughput.h"
#include "train/run_state.h"

namespace stoker {

// Seconds since the run was launched.
using Clock = std::function<double()>;
double seconds_since_launch();

class Trainer;

// Follows a run from the loop's own thread, and may call Trainer::stop. Long work, such as
// sampling, belongs in Trainer::off_the_clock.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void on_start(Trainer& /*trainer*/) {}
  // The step's update has been queued, so on a GPU a little work here costs no time.
  virtual void on_step(Trainer& /*trainer*/, const StepRecord& /*record*/) {}
  virtual void on_evaluation(Trainer& /*trainer*/, const EvaluationRecord& /*record*/) {}
  // The budget is spent. The last checkpoint and then the last evaluation follow.
  virtual void on_trained(Trainer& /*trainer*/) {}
  // A checkpoint is due; whoever keeps them writes it now.
  virtual void on_checkpoint(Trainer& /*trainer*/, CheckpointReason /*reason*/) {}
};

// What a Trainer reads. Only `batches` is required.
struct TrainerInputs {
  // Fills in the rows, of sequence_length + 1 tokens, of the step that follows `steps_done` steps
  // on this data. It runs ahead on another thread. A growing run cuts these into its first steps.
  std::function<void(int64_t steps_done, std::span<int32_t> rows)> batches;
  // Gives nothing when `interrupted` cut it short.
  std::function<std::optional<Evaluation>(const std::function<bool()>& interrupted)> evaluate;
  // Polled between steps and while evaluating.
  std::function<bool()> interrupted;
  Clock clock = seconds_since_launch;
  Peaks peaks;
  std::vector<Observer*> observers;
  // As `evaluate`, but only every eval.core_every_steps and at the end. It needs that one.
  std::function<std::optional<Figures>(const std::function<bool()>& interrupted)> score_core;
};

enum class Ending : uint8_t { done, stopped };

// The training loop: budgets, schedules, clipping, spike skipping, and when to evaluate and save.
// It reads and writes no files. Several ranks run it in step, by the leader's clock.
class Trainer {
 public:
  // `state` says how far the engine's weights have come.
  Trainer(Config config, Engine& engine, TrainerInputs inputs, RunState state = {});

  // Throws RunError, before that step's update, when the loss is not finite or has exploded. What
  // reading the data throws is thrown again after a checkpoint.
  Ending run();

  // Ends the run, with a checkpoint, before the next step.
  void stop() { stop_asked_ = true; }

  // Runs `work` on an idle device, and leaves its time out of the budget and the speed.
  void off_the_clock(const std::function<void()>& work);

  const Config& config() const { return config_; }
  Engine& engine() const { return *engine_; }
  const RunState& state() const { return state_; }
  const Peaks& peaks() const { return inputs_.peaks; }
  double now() const { return inputs_.clock(); }

  int64_t tokens() const { return state_.tokens(config_.train.batch_tokens); }

  // The share of the budget that is spent.
  double progress() const;

  // Where the schedule stands before the next step.
  SchedulePoint schedule_point() const;

  // Over all the timed steps so far.
  std::optional<double> tokens_per_second() const;

 private:
  void train_until_spent_or_stopped();
  int64_t place_in_batch() const;
  size_t stage_due() const;
  StepRecord take_step(std::span<const int32_t> batch);
  void average_weights();
  void check_health(const GradientSummary& summary) const;
  double end_lap();
  void read_data(const std::function<void()>& read);
  void rethrow_data_failure() const;
  bool stop_wanted();
  bool in_warmdown() const;
  bool evaluation_due() const;
  bool core_due() const;
  bool evaluate();
  bool checkpoint_due() const;
  void checkpoint(CheckpointReason reason);

  Config config_;
  Engine* engine_;
  TrainerInputs inputs_;
  RunState state_;
  double lap_start_ = 0;
  double saved_at_ = 0;
  int64_t saved_step_;
  bool stop_asked_ = false;
  std::exception_ptr data_failure_;
  std::string data_failure_text_;
};

}  // namespace stoker
