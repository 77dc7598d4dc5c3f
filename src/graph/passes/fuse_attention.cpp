#include "graph/passes/merge.h"

namespace stoker {
namespace {

// A value embedding's gradient reads only the value heads, which the rotation leaves alone. Taking
// the rotation first puts it next to attention.
void rotate_before_value_embeddings(Graph& graph) {
  for (size_t late = 1; late < graph.nodes.size(); ++late) {
    const auto* rotary = std::get_if<op::RotaryBackward>(&graph.nodes[late].op);
    if (rotary == nullptr) continue;
    const auto* embed = std::get_if<op::ValueEmbedBackward>(&graph.nodes[late - 1].op);
    if (embed != nullptr && embed->d_qkv == rotary->d_qkv) {
      std::swap(graph.nodes[late - 1], graph.nodes[late]);
    }
  }
}

// Attention's gradient starts from the dot products of its result with that result's gradient. The
// matmul that makes the gradient has it in registers.
void take_dots_in_matmuls(Graph& graph, const Target& target) {
  const Dataflow flow(graph);
  for (size_t late = 0; late < graph.nodes.size(); ++late) {
    auto* attention = std::get_if<op::AttentionBackward>(&graph.nodes[late].op);
    const auto early =
        attention != nullptr ? flow.last_writer(attention->d_out, late) : std::nullopt;
    if (!early || flow.last_writer(attention->forward.out, late) > early) continue;
    auto* matmul = std::get_if<op::Matmul>(&graph.nodes[*early].op);
    if (matmul == nullptr || matmul->out != attention->d_out) continue;

    op::Matmul giver = *matmul;
    op::AttentionBackward taker = *attention;
    taker.out_dots = graph.temporary(taker.forward.heads.heads, taker.d_out.rows, DType::f32);
    giver.head_dots = {taker.forward.out, taker.out_dots};
    if (!target.can_fuse(giver) || !target.can_fuse(taker)) continue;
    *matmul = giver;
    *attention = taker;
  }
}

}  // namespace

void fuse_attention(Graph& graph, const Target& target) {
  rotate_before_value_embeddings(graph);
  const auto combine = [](op::AttentionBackward op, const op::RotaryBackward& rotary,
                          bool is_shared) -> std::optional<Op> {
    if (rotary.qkv && rotary.qkv != op.forward.qkv) return {};
    op.rotation = rotary.rotation;
    op.fp8 = rotary.fp8;
    if (op.fp8 && !is_shared) op.d_qkv = {};
    return op;
  };
  merge<op::AttentionBackward>(graph, target, &op::RotaryBackward::d_qkv, combine);
  take_dots_in_matmuls(graph, target);
}

}  // namespace stoker
