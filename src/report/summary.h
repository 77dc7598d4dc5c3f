#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/provenance.h"
#include "train/setup.h"
#include "train/trainer.h"

namespace stoker {

// Gathers the closing block and summary.json as a run goes, so that a failed run has them too.
class Summary : public Observer {
 public:
  Summary(const Config& config, Provenance provenance);

  void describe(const Runtime& runtime);
  void describe_ranks(const JsonObject& facts) { facts_.add_all(facts); }
  void measure_memory(const Runtime& runtime);
  void end(double total_seconds);

  void on_start(Trainer& trainer) override;
  void on_step(Trainer& trainer, const StepRecord& record) override;
  void on_evaluation(Trainer& trainer, const EvaluationRecord& record) override;

  Figures figures() const;
  std::string json(const std::string& status, const std::string& error) const;

 private:
  void follow(const Trainer& trainer);

  std::string preset_;
  double dollars_per_hour_;
  Provenance provenance_;
  std::map<std::string_view, double> known_;
  JsonObject facts_;
  std::optional<double> first_step_seconds_;
  int64_t skipped_steps_ = 0;
};

// The closing block's figures, from a summary.json.
Figures closing_figures(const JsonView& summary);

}  // namespace stoker
