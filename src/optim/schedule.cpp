#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace stoker {
namespace {

// How far `progress` has come on the way from `start` to the end.
double share_since(double start, double progress) {
  return progress <= start ? 0 : std::min((progress - start) / (1 - start), 1.0);
}

// The progress at which the warm-up ended. Under a clock, that of a warm-up in steps follows from
// the pace so far.
double warmup_end(const OptimConfig& config, double warmup, const SchedulePoint& point) {
  if (config.warmup_steps == 0) return warmup;
  return point.progress * static_cast<double>(config.warmup_steps) /
         static_cast<double>(point.steps_done);
}

// llm.c starts the fall on a whole step.
double wsd_fall_start(const OptimConfig& config, const SchedulePoint& point) {
  const auto steps = static_cast<double>(point.last_step);
  return steps > 0 ? std::floor((1 - config.warmdown) * steps + 1e-9) / steps : 1 - config.warmdown;
}

double trapezoid_fall_start(const OptimConfig& config, const SchedulePoint& point) {
  const auto steps = static_cast<double>(point.last_step);
  if (!config.round_warmdown || steps == 0) return 1 - config.warmdown;
  return 1 - std::nearbyint(config.warmdown * steps) / steps;
}

// From 1 at the peak to 0 at the end.
double height(const OptimConfig& config, double warmup, const SchedulePoint& point) {
  const double since_warmup = share_since(warmup_end(config, warmup, point), point.progress);
  switch (config.schedule) {
    case ScheduleKind::cosine:
      return (1 + std::cos(std::numbers::pi * since_warmup)) / 2;
    case ScheduleKind::linear:
      return 1 - since_warmup;
    case ScheduleKind::wsd:
      return 1 - std::sqrt(share_since(wsd_fall_start(config, point), point.progress));
    case ScheduleKind::trapezoid:
      return 1 - share_since(trapezoid_fall_start(config, point), point.progress);
    case ScheduleKind::constant:
      break;
  }
  return 1;
}

double muon_momentum(const OptimConfig& config, const SchedulePoint& point) {
  if (point.steps_done < config.muon_momentum_steps) {
    return std::lerp(
        config.muon_momentum_start, config.muon_momentum,
        static_cast<double>(point.steps_done) / static_cast<double>(config.muon_momentum_steps));
  }
  if (config.muon_momentum_end == 0) return config.muon_momentum;
  return std::lerp(config.muon_momentum, config.muon_momentum_end,
                   share_since(trapezoid_fall_start(config, point), point.progress));
}

double decay_share(const OptimConfig& config, double progress) {
  if (config.decay_schedule == DecaySchedule::linear) return 1 - progress;
  return (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace

double rate_share(const OptimConfig& config, double warmup, const SchedulePoint& point) {
  if (point.steps_done < config.warmup_steps) {
    return static_cast<double>(point.steps_done + 1) / static_cast<double>(config.warmup_steps);
  }
  if (point.progress < warmup) return point.progress / warmup;
  return std::lerp(config.final_lr_share, 1.0, height(config, warmup, point));
}

UpdateSettings update_settings(const OptimConfig& config, double warmup, const SchedulePoint& point,
                               int64_t updates_done, double grad_norm) {
  const bool clipped = config.clip > 0 && grad_norm > config.clip;
  return {
      .schedule = static_cast<float>(rate_share(config, warmup, point)),
      .gradient_scale = static_cast<float>(clipped ? config.clip / grad_norm : 1),
      .step = static_cast<float>(updates_done + 1),
      .muon_momentum = static_cast<float>(muon_momentum(config, point)),
      .muon_decay = static_cast<float>(config.weight_decay * decay_share(config, point.progress)),
      .progress = static_cast<float>(point.progress),
  };
}

}  // namespace stoker
