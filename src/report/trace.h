#pragma once

#include <string>
#include <vector>

#include "train/trainer.h"

namespace stoker {

// Writes a few steps, kernel by kernel, as a trace for Perfetto or chrome://tracing. It leaves out
// a launch's first step, unless that is the only one. The leader's exchanges with other ranks get a
// track of their own.
class TraceWriter : public Observer {
 public:
  static constexpr int64_t kSteps = 3;
  static constexpr size_t kMostEvents = 30'000;  // about 4 MB

  // Throws InputError rather than replace a file that is no trace.
  explicit TraceWriter(std::string path);

  void on_start(Trainer& trainer) override;
  void on_step(Trainer& trainer, const StepRecord& record) override;

 private:
  void add_event(const std::string& name, int track, double start_ms, double duration_ms,
                 const JsonObject& details);
  void add_exchanges(Moment step_start, double step_start_ms);
  void write() const;

  std::string path_;
  std::vector<TimedRun> runs_;
  std::deque<TimedExchange> exchanges_;
  std::vector<JsonObject> events_;
  int64_t steps_seen_ = 0;
  double end_ms_ = 0;
};

}  // namespace stoker
