#include "model/flops.h"

#include <algorithm>
#include <cmath>

namespace stoker {

double attention_flops(int64_t width, int64_t length, int64_t window) {
  const int64_t most = std::min(window, length - 1) + 1;
  const int64_t pairs = most * (most + 1) / 2 + (length - most) * most;
  const double mean_keys_seen = static_cast<double>(pairs) / static_cast<double>(length);
  return 2 * static_cast<double>(width) * mean_keys_seen;
}

FlopCounts count_flops(const ir::Graph& forward, int64_t length) {
  const std::vector<bool> live = forward.live();
  int64_t weights = 0, dense_products = 0;
  double products = 0, scores = 0;
  for (ir::Id id = 0; id < forward.size(); ++id) {
    const ir::Node& node = forward[id];
    if (!live[id]) continue;
    if (node.op == ir::Op::matmul) weights += node.shape.cols * forward[node.in[0]].shape.cols;
    if (node.op == ir::Op::head_loss) weights += node.a * forward[node.in[0]].shape.cols;
    if (node.op != ir::Op::attention) continue;
    const int64_t query_width = forward[node.in[0]].shape.cols;
    products += attention_flops(query_width + node.shape.cols, length, node.b);
    scores += attention_flops(query_width, length, node.b);
    dense_products += 2 * (query_width + node.shape.cols) * std::min(node.b, length);
  }
  // Attention has two products forward and four backward, and one more to recompute the scores.
  return {.model = 6 * weights + std::llround(3 * products),
          .dense = 6 * weights + 3 * dense_products,
          .hardware = 6 * weights + std::llround(3 * products + scores)};
}

}  // namespace stoker
