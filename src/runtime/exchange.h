#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "ranks/ranks.h"
#include "runtime/run_plan.h"

namespace stoker {

struct TimedExchange {
  const char* name;
  int64_t bytes = 0;
  Moment start, end;
};

// The part of an Engine that deals with other ranks. Every rank makes the same calls.
class Exchange {
 public:
  // Throws InputError when the ranks' plans differ.
  Exchange(Ranks& ranks, Device& device, const RunPlan& plan, const Bindings& bindings);

  // A stage's pass, cut where each bucket of gradients is complete.
  const std::vector<Schedule>& pass_parts(size_t stage) const { return pass_parts_.at(stage); }

  // Starts adding up the ranks' gradients of one part, beside the parts that follow. Work given to
  // the device after the last part waits for them all, and for the others' slots of each table.
  void sum_gradients(size_t stage, size_t part);

  // Under ZeRO-1, gives every rank the master weights that the others have just updated.
  void share_updates();

  // Replaces each FP8 tensor's amax with the largest on any rank.
  void agree_on_amax(std::vector<float>& scales);

  // The step's summed loss and squared gradient norm, from this rank's.
  std::vector<double> step_totals(float loss, float squared_norm);

  // Gives every rank the leader's weights and scales, and its moments unless they are sharded.
  void copy_leaders_state();

  // For a sharded tensor: one puts it together at its `value`, and the other hands out the
  // leader's `value` to the owners. That also hands out a table's state, which every rank holds.
  void assemble(const StateTensor& tensor);
  void distribute(const StateTensor& tensor);

  // Whether all hold the same master weights, bit for bit.
  bool weights_agree();

  // While `times` is not null, a step's exchanges are appended there. Each is filled in by the
  // time that the device has been synchronized.
  void record_times(std::deque<TimedExchange>* times) { times_ = times; }

 private:
  using Operation = void (Collective::*)(std::span<const Stretch>);

  void start(const char* name, Operation operation, Region region, const std::vector<Span>& spans);
  void share(Region region, const std::vector<Span>& spans, const char* name = nullptr);
  std::byte* address(Region region, int64_t element) const;

  Ranks* ranks_;
  Device* device_;
  const RunPlan* plan_;
  Bindings bindings_;
  std::unique_ptr<Collective> devices_own_;
  Collective* collective_;
  std::vector<std::vector<Schedule>> pass_parts_;
  std::deque<TimedExchange>* times_ = nullptr;
};

}  // namespace stoker
