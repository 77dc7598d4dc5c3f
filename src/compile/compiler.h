#pragma once

#include "compile/passes/passes.h"

// The passes in their order, for each kind of schedule.
namespace stoker {

struct TrainingOptions {
  Recompute recompute = Recompute::none;
  bool fp8 = false;
  bool fp8_head = true;
};

// The passes that come first, whether or not a backward pass follows.
ir::Graph fitted_to_kernels(const ir::Graph& model, const Frame& frame, const Target& target);

// Ready for compile_into, with `model`'s one root going to the last of frame.bound.
ir::Graph forward_graph(const ir::Graph& model, const Frame& frame, const Target& target);

Graph compile_forward(const ir::Graph& model, const Frame& frame, const Target& target);

// The IR of both passes, whose first roots are `model`'s. It lists frame.fp8_sites.
ir::Graph training_graph(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                         const Target& target, const GradientEnds& ends = {});

// Also adds frame.loss_scale times the gradient of that root's sum to Region::gradients, and lists
// frame.fp8_sites. `trained` gets the IR of both passes.
Graph compile_training(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                       const Target& target, ir::Graph& trained);

// Appends a graph whose roots are outputs already.
void compile_into(Graph& schedule, const ir::Graph& graph, const Frame& frame,
                  const Target& target);

}  // namespace stoker
