#pragma once

#include "train/trainer.h"

namespace stoker {

// Points out a schedule that does not do what its keys suggest.
class RateWarnings : public Observer {
 public:
  void on_start(Trainer& trainer) override;
  void on_step(Trainer& trainer, const StepRecord& record) override;
};

}  // namespace stoker
