#include "model/model_hash.h"

#include <algorithm>
#include <bit>

#include "core/checksum.h"
#include "model/builder.h"

namespace stoker {
namespace {

// Weights and tables count by what they are, and not by where they were put.
void add_attributes(const TracedModel& model, const ir::Node& node, Checksum& sum) {
  if (node.op == ir::Op::table) {
    sum.add(&model.graph.tables[node.a], node.shape.rows * node.shape.cols * size_of(DType::f32));
  } else if (node.op == ir::Op::parameter) {
    const int64_t end = node.a + node.shape.rows * node.shape.cols;
    const std::vector<Parameter>& all = model.parameters.list();
    auto part = std::ranges::upper_bound(all, node.a, {}, &Parameter::offset) - 1;
    for (; part != all.end() && part->offset < end; ++part) {
      sum.add(part->name);
      sum.add_number(part->offset - node.a);
    }
  } else {
    sum.add_number(node.a);
    if (node.op != ir::Op::setting) sum.add_number(node.b);
    sum.add_number(std::bit_cast<uint32_t>(static_cast<float>(node.number)));
  }
}

}  // namespace

// Each node's sum covers those of its operands, so the order of building does not count.
std::vector<uint64_t> node_hashes(const TracedModel& model) {
  const ir::Graph& graph = model.graph;
  std::vector<uint64_t> sums;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    Checksum sum;
    sum.add(name_of(node.op));
    for (const ir::Id operand : node.in) sum.add_number(sums[operand]);
    sum.add_number(node.shape.rows);
    sum.add_number(node.shape.cols);
    add_attributes(model, node, sum);
    sums.push_back(sum.value());
  }
  return sums;
}

std::string model_hash(const ModelConfig& config) {
  const TracedModel model = trace(config);
  return to_hex(node_hashes(model)[model.graph.roots.front()]);
}

}  // namespace stoker
