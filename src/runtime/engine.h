#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/exchange.h"
#include "runtime/run_plan.h"

namespace stoker {

struct GradientSummary {
  double loss = 0;  // the mean over the step's scored tokens
  double grad_norm = 0;
};

// One run of one of the plan's schedules.
struct TimedRun {
  const Graph* graph;
  std::vector<NodeTime> times;
  Moment ended;
};

// A plan with its memory and kernels on a device. It allocates nothing after construction. The
// host waits once a step, for the loss and gradient norm, so that clipping, skipping and stopping
// on a NaN are ordinary host code that runs before the weights change. With several ranks, all call
// compute_gradients and update together, and get the same results.
class Engine {
 public:
  // Weights start as zeros: call initialize() or write them.
  Engine(Device& device, RunPlan plan, Ranks& ranks = Ranks::alone());
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const RunPlan& plan() const { return plan_; }
  Device& device() const { return *device_; }
  Ranks& ranks() const { return *ranks_; }
  Exchange* exchange() const { return exchange_.get(); }  // null for one rank

  void initialize(uint64_t seed);

  // Optional, once the weights are in place: on a GPU, runs one pass on made-up tokens and forgets
  // it, so that the first step does not wait for kernels to be loaded and timed.
  void compile();

  // Everything that a resumed run needs: parameters under their own names, then the optimizer's
  // moments, then "fp8_scale.<site>".
  std::vector<StateTensor> state() const;

  // For one rank these do nothing, and with several all call them. A state tensor's value can be
  // read right after assemble(). The leader loads a state by writing and distributing each tensor,
  // or only writing the weights, and copy_leaders_state() completes it.
  void assemble(const StateTensor& tensor);
  void distribute(const StateTensor& tensor);
  void copy_leaders_state();

  // For values in the regions, such as parameter.in(Region::gradients). Both wait.
  std::vector<float> read(Value value);
  void write(Value value, std::span<const float> values);
  // The value's device address, for copies that should not wait.
  void* address(Value value) const;
  const Bindings& bindings() const { return bindings_; }

  // For a model that draws random numbers: until the next call, they follow from these two and from
  // each sequence's tokens.
  void seed_draws(uint64_t seed, int64_t step);

  // The steps that follow are those of plan().stage(number). At first they are plan()'s own.
  void enter_stage(size_t number) { stage_ = number; }
  const RunPlan& stage() const { return plan_.stage(stage_); }

  // Runs all the passes of one step and waits. `rows` holds step_sequences rows of length + 1
  // tokens, best in memory from Device::allocate_host. `while_running` is called once the work is
  // queued: host work done there costs no time on a GPU.
  GradientSummary compute_gradients(std::span<const int32_t> rows,
                                    const std::function<void()>& while_running = {});

  // Applies the gradients, without waiting.
  void update(const UpdateSettings& settings);

  // Takes the weights into a mean that then has `count` of them, without waiting. With `is_last`,
  // that mean replaces them.
  void average(int64_t count, bool is_last);

  // Each position's loss, for any number of sequences of `length` tokens. A negative target
  // gives 0, and so does one that is marked as unscored.
  std::vector<float> row_losses(std::span<const int32_t> tokens, std::span<const int32_t> targets);

  // While `runs` is not null, each schedule runs op by op and appends its times there.
  void record_times(std::vector<TimedRun>* runs) { timed_runs_ = runs; }

  // Fills the arena with NaN. Results must not change: nothing is read before it is written.
  void poison_arena();

 private:
  struct Compiled {
    const Schedule* schedule;
    std::unique_ptr<Program> program;  // made at first use
  };

  struct Stage {
    std::vector<Compiled> pass_parts;  // one, unless ranks exchange gradients between them
    Compiled measure, update;
  };

  void make_program(Compiled& compiled);
  void run(Compiled& compiled);
  void share_updates();
  void refresh_weights();
  void run_pass(const int32_t* rows, int64_t number, bool is_last = false);
  void write_marked(const IoValues& io, std::span<const int32_t> tokens, const int32_t* targets,
                    int64_t stride, float weight);
  float answer_weight(std::span<const int32_t> rows);
  void write_seeds(const int32_t* rows);
  void run_passes(std::span<const int32_t> rows);
  bool adapt_fp8_scales();
  Value fp8_scales() const;

  Device* device_;
  Ranks* ranks_;
  RunPlan plan_;
  Allocation memory_;
  Bindings bindings_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<Stage> stages_;
  size_t stage_;
  Compiled evaluate_, refresh_, refresh_dense_, average_;
  // These outlive their copies to the device.
  UpdateSettings settings_, average_settings_;
  std::vector<int32_t> pass_numbers_;
  uint64_t draws_ = 0;
  bool weights_stale_ = false;
  float answer_weight_ = 1;
  std::vector<TimedRun>* timed_runs_ = nullptr;
};

}  // namespace stoker
