#pragma once

#include <array>
#include <optional>

#include "backend/device.h"
#include "compile/passes/passes.h"
#include "model/flops.h"
#include "model/weights.h"
#include "optim/optimizer.h"
#include "runtime/exchange_plan.h"

namespace stoker {

struct PlanRequest {
  ModelConfig model;
  std::optional<OptimConfig> optim;  // absent: evaluation only, with no gradients or moments
  int64_t length = 0;                // of a sequence; at most model.context
  int64_t step_sequences = 0;        // the sequences of one optimizer step

  int64_t micro_batch = 0;             // divides step_sequences; 0: chosen to fit
  std::optional<Recompute> recompute;  // absent: the least that fits
  int64_t memory_bytes = 0;            // what the run may take; 0: no limit

  bool fp8 = false;
  bool fp8_head = true;
  bool fuse = true;
  std::string attention = "auto";
  bool deterministic = false;

  int32_t rank = 0;  // the ranks share a step's passes
  int32_t ranks = 1;
  bool zero = true;       // and, with this, the optimizer's state
  bool portable = false;  // only the kernels that every card has

  bool conversations = false;  // rows may hold core/token_marks.h's marks

  // A run that grows starts with its steps, and its attention's windows, halved this often.
  int64_t batch_doublings = 0;
  int64_t window_doublings = 0;

  KernelRequest kernels() const;
};

struct Schedule {
  Graph graph{DType::f32};
  MemoryPlan memory;
};

// Region::io.
struct IoValues {
  Value tokens, targets;  // i32 (micro_batch * length, 1)
  Value row_loss;
  Value totals;  // f32 (2, 1): the summed loss and the squared gradient norm
  Value settings;
  Value seeds;                 // i32, like the tokens; only for a model that draws random numbers
  Value starts, loss_weights;  // i32 and f32, like the tokens; only for conversations
  Value pass;  // i32 (1, 1): which of the step's passes is running; only for a model with tables
};

// Everything about a run that is known before any memory is allocated.
struct RunPlan {
  PlanRequest request;  // with micro_batch and recompute decided
  Weights weights;
  IoValues io;
  OptimizerState optimizer;
  std::vector<Fp8Site> fp8_sites;
  std::vector<SparseGradient> sparse;
  ExchangePlan exchange;  // empty for one rank

  // When only evaluating, the first three are empty.
  Schedule pass;           // forward and backward on one micro-batch
  Schedule measure;        // the gradient's norm
  Schedule update;         // the optimizer
  Schedule evaluate;       // forward on one micro-batch, never in FP8
  Schedule refresh;        // Region::weights from Region::master
  Schedule refresh_dense;  // the same without the tables, whose update does it
  Schedule average;        // of the weights, with optim.average

  // The stages that a growing run passes on its way to this one, which share its memory.
  std::vector<RunPlan> earlier;

  std::array<int64_t, kRegionCount> region_bytes{};
  int64_t arena_bytes = 0;  // shared by the schedules
  FlopCounts flops;
  ir::Graph ir;  // the model's forward pass, and when training its backward pass

  // A step's passes are dealt out in order, and the first ranks take any that are left over.
  int64_t first_pass_of(int32_t rank) const;
  int64_t passes_per_step() const {  // on this rank
    return first_pass_of(request.rank + 1) - first_pass_of(request.rank);
  }
  const RunPlan& stage(size_t number) const {
    return number < earlier.size() ? earlier[number] : *this;
  }
  int64_t peak_bytes() const;
  int64_t& bytes_of(Region region) { return region_bytes.at(static_cast<size_t>(region)); }
};

// Throws InputError, with what is needed and what to change, when nothing fits.
RunPlan plan_run(const PlanRequest& request, const Target& target);

}  // namespace stoker
