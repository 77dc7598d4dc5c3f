#include "compile/compiler.h"

#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Id;
using ir::Op;

// Tensor cores read only the compute type, so an operand that is held in another is
// copied.
ir::Graph with_typed_operands(const ir::Graph& graph, const Frame& frame, DType compute_type) {
  const auto is_mistyped = [&](Id id) {
    while (graph[id].op == Op::slice || graph[id].op == Op::barrier) id = graph[id].in[0];
    const ir::Node& node = graph[id];
    if (node.op == Op::table || node.op == Op::total) return compute_type != DType::f32;
    return node.op == Op::input && !node.is_int && frame.bound[node.a].dtype != compute_type;
  };
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op == Op::matmul || node.op == Op::attention || node.op == Op::attention_backward) {
      for (size_t operand = 0; operand < node.in.size(); ++operand) {
        if (!is_mistyped(graph[id].in[operand])) continue;
        Id& in = node.in[operand];
        in = rewriter.to.add({Op::copy, {in}, rewriter.to[in].shape});
      }
    }
    return make(rewriter.to, node);
  });
}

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

ir::Graph fitted_to_kernels(const ir::Graph& model, const Frame& frame, const Target& target) {
  return pad_narrow_keys(sum_narrow_matmuls(model), frame.length, target);
}

ir::Graph forward_graph(const ir::Graph& model, const Frame& frame, const Target& target) {
  ir::Graph graph = expand_losses(fitted_to_kernels(model, frame, target), false).graph;
  bind_result(graph, frame);
  return graph;
}

Graph compile_forward(const ir::Graph& model, const Frame& frame, const Target& target) {
  return schedule_of(forward_graph(model, frame, target), frame, target);
}

ir::Graph training_graph(const ir::Graph& model, Frame& frame, const TrainingOptions& options,
                         const Target& target, const GradientEnds& ends) {
  const Target::Abilities abilities = target.abilities();
  ir::Graph graph = fitted_to_kernels(model, frame, target);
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
  const ir::Graph typed = with_typed_operands(graph, frame, target.compute_type());
  partition(own_concat_parts(align_operands(push_slices(typed))), frame, target, schedule);
}

}  // namespace stoker
