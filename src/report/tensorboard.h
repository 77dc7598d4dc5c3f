#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "train/trainer.h"

namespace stoker {

// Writes the figures of metrics.jsonl to a new event file in `folder`, for TensorBoard.
class TensorBoardLog : public Observer {
 public:
  explicit TensorBoardLog(std::string folder) : folder_(std::move(folder)) {}

  void on_start(Trainer& trainer) override;
  void on_step(Trainer& trainer, const StepRecord& record) override;
  void on_evaluation(Trainer& trainer, const EvaluationRecord& record) override;

 private:
  void write_scalars(int64_t step, const Figures& figures);
  void write_event(int64_t step, const std::string& payload);

  std::string folder_;
  std::string path_;
  std::ofstream file_;
};

}  // namespace stoker
