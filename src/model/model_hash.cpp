#include "model/model_hash.h"

#include <bit>

#include "core/checksum.h"
#include "model/builder.h"

namespace stoker {

// Each node's sum covers those of its operands, so the order of building does not count.
std::string model_hash(const ModelConfig& config) {
  const ir::Graph graph = trace(config).graph;
  std::vector<uint64_t> sums;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    Checksum sum;
    sum.add(name_of(node.op));
    for (const ir::Id operand : node.in) sum.add_number(sums[operand]);
    for (const int64_t number : {node.shape.rows, node.shape.cols, node.a}) sum.add_number(number);
    if (node.op != ir::Op::setting) sum.add_number(node.b);
    sum.add_number(std::bit_cast<uint32_t>(static_cast<float>(node.number)));
    if (node.op == ir::Op::parameter) sum.add(node.name);
    sums.push_back(sum.value());
  }
  Checksum whole;
  whole.add_number(sums[graph.roots.front()]);
  whole.add(graph.tables.data(), std::ssize(graph.tables) * size_of(DType::f32));
  return to_hex(whole.value());
}

}  // namespace stoker
