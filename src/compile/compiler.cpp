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

Graph compile_training(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                       const Target& target, ir::Graph& trained) {
  const Target::Abilities abilities = target.abilities();
  trained = sum_narrow_matmuls(model);
  if (options.fp8) trained = choose_fp8(trained, frame.tokens, options.fp8_head);
  trained = differentiate(expand_losses(trained, frame.fuse && abilities.hides_epilogues),
                          frame.loss_scale, frame.fuse && abilities.takes_out_dots);
  bind_result(trained, frame);
  if (options.recompute != Recompute::none) trained = recompute(trained, options.recompute);
  if (options.fp8) {
    trained = cast_to_fp8(trained, options.recompute == Recompute::none, frame.fp8_sites);
  }
  return schedule_of(trained, frame, target);
}

void compile_into(Graph& schedule, const ir::Graph& graph, const Frame& frame,
                  const Target& target) {
  partition(own_concat_parts(align_operands(push_slices(graph))), frame, target, schedule);
}

}  // namespace stoker
