#include "compile/compiler.h"

namespace stoker {
namespace {

void bind_result(ir::Graph& graph, const Frame& frame) {
  ir::Id& root = graph.roots.front();
  graph.origin = {};
  root = graph.add({ir::Op::output, {root}, graph[root].shape, std::ssize(frame.bound) - 1});
}

Graph schedule_of(const ir::Graph& graph, const Frame& frame, const Target& target) {
  Graph schedule(target.compute_type());
  compile_into(schedule, graph, frame, target);
  chunk_losses(schedule, target);
  return schedule;
}

}  // namespace

ir::Graph forward_graph(const ir::Graph& model, const Frame& frame) {
  ir::Graph graph = expand_losses(sum_narrow_matmuls(model), false).graph;
  bind_result(graph, frame);
  return graph;
}

Graph compile_forward(const ir::Graph& model, const Frame& frame, const Target& target) {
  return schedule_of(forward_graph(model, frame), frame, target);
}

ir::Graph training_graph(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                         const Target& target, const GradientEnds& ends) {
  const Target::Abilities abilities = target.abilities();
  ir::Graph graph = sum_narrow_matmuls(model);
  if (options.fp8) graph = choose_fp8(graph, frame.tokens, options.fp8_head);
  graph = differentiate(expand_losses(graph, frame.fuse && abilities.hides_epilogues),
                        frame.loss_scale, frame.fuse && abilities.takes_out_dots, ends);
  if (options.recompute != Recompute::none) graph = recompute(graph, options.recompute);
  if (!options.fp8) return graph;
  return cast_to_fp8(graph, options.recompute == Recompute::none, frame.fp8_sites);
}

Graph compile_training(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                       const Target& target, ir::Graph& trained) {
  trained = training_graph(model, frame, options, target);
  bind_result(trained, frame);
  return schedule_of(trained, frame, target);
}

void compile_into(Graph& schedule, const ir::Graph& graph, const Frame& frame,
                  const Target& target) {
  partition(own_concat_parts(align_operands(push_slices(graph))), frame, target, schedule);
}

}  // namespace stoker
