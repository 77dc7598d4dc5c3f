#include "report/trace.h"

#include <algorithm>
#include <cmath>

#include "compile/cost.h"
#include "core/error.h"
#include "core/files.h"

namespace stoker {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;

Moment start_of(const TimedRun& run) {
  const Milliseconds length(run.times.back().start_ms + run.times.back().duration_ms);
  return run.ended - std::chrono::duration_cast<Moment::duration>(length);
}

bool is_trace(std::string_view file) {
  return file.substr(0, 256).find(R"("traceEvents")") != std::string_view::npos;
}

}  // namespace

TraceWriter::TraceWriter(std::string path) : path_(std::move(path)) {
  require_replaceable(path_, is_trace, "a trace", "--trace");
}

void TraceWriter::on_start(Trainer& trainer) {
  make_folder(parent_folder(path_));
  write();  // a path that cannot be written fails now
  trainer.engine().record_times(&runs_);
  if (Exchange* exchange = trainer.engine().exchange()) exchange->record_times(&exchanges_);
}

void TraceWriter::on_step(Trainer& trainer, const StepRecord& record) {
  if (++steps_seen_ > kSteps + 1) return;
  if (steps_seen_ == 2) {
    events_.clear();
    end_ms_ = 0;
  }
  const double step_start = end_ms_;
  Exchange* exchange = trainer.engine().exchange();
  for (const TimedRun& run : runs_) {
    // Between ranks, the gaps matter: they are spent waiting for exchanges.
    const double run_start =
        exchange == nullptr
            ? end_ms_
            : step_start + Milliseconds(start_of(run) - start_of(runs_.front())).count();
    for (size_t i = 0; i < run.times.size(); ++i) {
      const Node& node = run.graph->nodes[i];
      const auto [start, duration] = run.times[i];
      end_ms_ = run_start + start + duration;
      if (events_.size() >= kMostEvents) continue;
      add_event(describe(node), 1, run_start + start, duration,
                node.layer < 0 ? JsonObject() : JsonObject().add("layer", node.layer));
    }
  }
  if (exchange != nullptr) {
    trainer.engine().device().synchronize();
    add_exchanges(start_of(runs_.front()), step_start);
    if (steps_seen_ > kSteps) exchange->record_times(nullptr);
  }
  add_event(fmt::format("step {}", record.step), 0, step_start, end_ms_ - step_start,
            JsonObject().add("loss", record.loss));
  runs_.clear();
  if (steps_seen_ > kSteps) trainer.engine().record_times(nullptr);
  trainer.off_the_clock([this] { write(); });
}

void TraceWriter::add_exchanges(Moment step_start, double step_start_ms) {
  for (const auto& [name, bytes, start, end] : exchanges_) {
    const double start_ms = step_start_ms + Milliseconds(start - step_start).count();
    const double duration_ms = Milliseconds(end - start).count();
    add_event(name, 2, start_ms, duration_ms, JsonObject().add("bytes", bytes));
    end_ms_ = std::max(end_ms_, start_ms + duration_ms);
  }
  exchanges_.clear();
}

void TraceWriter::add_event(const std::string& name, int track, double start_ms, double duration_ms,
                            const JsonObject& details) {
  const auto microseconds = [](double ms) { return std::round(ms * 1e6) / 1e3; };
  events_.push_back(JsonObject()
                        .add("name", name)
                        .add("ph", "X")
                        .add("pid", 0)
                        .add("tid", track)
                        .add("ts", microseconds(start_ms))
                        .add("dur", microseconds(duration_ms))
                        .add("args", details));
}

void TraceWriter::write() const {
  write_file(path_, JsonObject().add("displayTimeUnit", "ms").add("traceEvents", events_).lines());
}

}  // namespace stoker
