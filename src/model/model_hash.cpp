#include "model/model_hash.h"

#include "core/checksum.h"
#include "model/decoder.h"

namespace stoker {

std::string model_hash(const ModelConfig& config) {
  const Weights weights = declare_weights(config, DType::f32);
  Checksum sum;
  for (const Parameter& parameter : weights.parameters.list()) {
    sum.add(parameter.name);
    for (const int64_t length : parameter.shape) sum.add_number(length);
  }

  Graph graph(DType::f32);
  const Value tokens = in_region(Region::io, DType::i32, 0, config.context, 1);
  decoder(graph, config, weights, tokens, config.context);
  for (Node& node : graph.nodes) {
    sum.add(name_of(node.op));
    for (const Value* input : operands_of(node.op).reads) {
      sum.add_number(input->buffer);
      sum.add_number(input->offset);
    }
  }
  return to_hex(sum.value());
}

}  // namespace stoker
