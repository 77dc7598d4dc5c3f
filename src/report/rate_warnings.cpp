#include "report/rate_warnings.h"

#include "core/log.h"

namespace stoker {
namespace {

// `warmup_end` is a share of the budget. The other schedules fall from where the warm-up ends.
void warn_of_overlap(const OptimConfig& optim, const char* warmup_key, double warmup_end) {
  constexpr double kRounding = 1e-9;
  if (optim.schedule != ScheduleKind::wsd && optim.schedule != ScheduleKind::trapezoid) return;
  if (warmup_end + optim.warmdown <= 1 + kRounding) return;
  note(
      "warning: {} ends the warm-up at {:.0f}% of the budget, and optim.warmdown starts the fall "
      "at {:.0f}%, so the rate jumps down where the warm-up ends; lower one of them",
      warmup_key, 100 * warmup_end, 100 * (1 - optim.warmdown));
}

}  // namespace

void RateWarnings::on_start(Trainer& trainer) {
  const Config& config = trainer.config();
  const int64_t steps = config.train.last_step();
  const int64_t warmup_steps = config.optim.warmup_steps;
  warn_of_overlap(config.optim, "train.warmup", config.train.warmup);
  if (steps == 0) return;
  if (warmup_steps > steps) {
    note(
        "warning: optim.warmup_steps is {} and the run has {} steps, so the rate never reaches "
        "optim.lr; train.warmup=0.1 warms up for a tenth of any budget",
        warmup_steps, steps);
  } else if (warmup_steps < steps && config.train.seconds == 0) {
    warn_of_overlap(config.optim, "optim.warmup_steps",
                    static_cast<double>(warmup_steps) / static_cast<double>(steps));
  }
}

// Under a clock, only the pace shows where a warm-up in steps ends.
void RateWarnings::on_step(Trainer& trainer, const StepRecord& record) {
  const Config& config = trainer.config();
  if (config.train.seconds == 0) return;
  if (record.step == config.optim.warmup_steps) {
    warn_of_overlap(config.optim, "optim.warmup_steps", trainer.progress());
  } else if (record.step < config.optim.warmup_steps && trainer.progress() >= 1) {
    note(
        "warning: the budget ran out at step {}, inside the {} of optim.warmup_steps, so the rate "
        "never reached optim.lr; train.warmup=0.1 warms up for a tenth of any budget",
        record.step, config.optim.warmup_steps);
  }
}

}  // namespace stoker
