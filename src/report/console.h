#pragma once

#include "core/progress.h"
#include "train/trainer.h"

namespace stoker {

// Shows a run on standard error: a live line on a terminal, and plain lines in a pipe.
class Console : public Observer {
 public:
  void on_step(Trainer& trainer, const StepRecord& record) override;
  void on_evaluation(Trainer& trainer, const EvaluationRecord& record) override;

 private:
  Progress progress_{"training"};
  bool shown_any_ = false;
};

}  // namespace stoker
