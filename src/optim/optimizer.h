#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compile/graph.h"
#include "compile/sparse_gradients.h"
#include "compile/target.h"
#include "model/model_config.h"
#include "model/parameters.h"
#include "optim/optim_config.h"

namespace stoker {

// An f32 tensor of a run's state, under the name that a checkpoint gives it.
struct StateTensor {
  std::string name;
  std::vector<int64_t> shape;
  Value value;

  // A sharded tensor is whole only while it is saved or loaded, at a `value` in the idle
  // gradients. This rank keeps the elements from `held_from` on in `held`, which may be absent.
  Value held;
  int64_t held_from = 0;

  bool is_sharded() const { return value.is_in(Region::gradients); }
};

// The elements of the flat parameters that one rank updates under ZeRO-1.
struct OwnedRange {
  int64_t first = 0;
  int64_t end = 0;
};

struct OptimizerState {
  std::vector<StateTensor> tensors;  // such as "adam_m.embed" and "muon_momentum.layers.0.q"
  int64_t size = 0;                  // of Region::optimizer, in floats; it starts as zeros
};

// Appends one update of every parameter, or of the owned elements. `settings` holds an
// UpdateSettings. Tables have no owner: every rank updates the rows that are in `sparse`.
OptimizerState append_update(Graph& graph, const Target& target, const Parameters& parameters,
                             const OptimConfig& config, const ModelConfig& model, Value settings,
                             std::optional<OwnedRange> owned = {},
                             std::span<const SparseGradient> sparse = {});

// Appends one step of the dense weights' running mean, and adds that mean to `state`. In
// `settings`, `schedule` is the newest weights' share, and a `progress` of 1 puts the mean in their
// place.
void append_average(Graph& graph, const Target& target, const Parameters& parameters,
                    Value settings, std::optional<OwnedRange> owned, OptimizerState& state);

// ranks + 1 offsets that cut the dense parameters into ranges with about equal state. A rule's
// parameters are cut anywhere, and Muon's matrices stay whole.
std::vector<int64_t> zero_cuts(const Parameters& parameters, const OptimConfig& config,
                               const ModelConfig& model, int32_t ranks);

}  // namespace stoker
