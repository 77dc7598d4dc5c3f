#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/core_tasks.h"
#include "formats/questions.h"
#include "train/setup.h"
#include "train/trainer.h"

namespace stoker {

// One launch of a run.
struct TrainJob {
  RunInputs inputs;
  std::string folder;
  std::vector<Observer*> observers;   // called after the folder's own
  std::function<bool()> interrupted;  // true: save and stop
  Clock clock = seconds_since_launch;
  Ranks* ranks = &Ranks::alone();    // only the leader uses the folder and the observers
  std::vector<Question> questions;   // scored at each validation
  std::vector<CoreTask> core_tasks;  // scored as eval.core_every_steps says

  // Both throw InputError when this run cannot score them.
  void read_questions(const std::string& path);
  void read_core(const std::string& path);
};

struct RunResult {
  Ending ending = Ending::done;
  Figures figures;       // those of the closing block
  std::string summary;   // the text of summary.json
  bool earlier = false;  // the run had finished before this launch, which did nothing
};

// Trains in the folder, going on from its newest sound checkpoint, and leaves summary.json there
// whether the run is done, stopped or failed. A failure is then thrown again.
RunResult run_job(const TrainJob& job);

// Trainer inputs that read a dataset, which must outlive them, as the config says.
TrainerInputs dataset_inputs(const Config& config, const Dataset& data, Runtime& runtime);

// Makes each validation score the questions too, if there are any.
void add_questions(std::span<const Question> questions, Engine& engine, TrainerInputs& inputs);
void add_core(std::span<const CoreTask> tasks, Runtime& runtime, TrainerInputs& inputs);

}  // namespace stoker
