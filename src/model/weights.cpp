#include "model/weights.h"

#include <fmt/format.h>

namespace stoker {

Weights weights_of(const TracedModel& model, const ModelConfig& config, DType compute_type) {
  std::map<std::string, Value> declared;
  for (ir::Id id = 0; id < model.graph.size(); ++id) {
    const ir::Node& node = model.graph[id];
    if (node.op != ir::Op::parameter) continue;
    declared.try_emplace(
        node.name, in_region(Region::master, DType::f32, node.a, node.shape.rows, node.shape.cols));
  }
  const auto matrix = [&](const std::string& name) {
    const Value master = declared[name];
    if (!master || compute_type == DType::f32) return master;
    return in_region(Region::weights, compute_type, master.offset, master.rows, master.cols);
  };
  const auto linear = [&](const std::string& name) {
    return LinearWeights{matrix(name), declared[name + ".bias"]};
  };
  const auto norm = [&](const std::string& name) {
    return NormWeights{declared[name + ".gain"], declared[name + ".bias"]};
  };

  Weights weights{model.parameters,    matrix("embed"),
                  matrix("positions"), {},
                  norm("final_norm"),  matrix(config.tied_head ? "embed" : "head")};
  for (int64_t index = 0; index < config.layers; ++index) {
    const auto scale = [&](const char* name) {
      return declared[name] ? declared[name].view(index, 1, 1) : Value{};
    };
    const std::string layer = fmt::format("layers.{}.", index);
    weights.layers.push_back({scale("residual_scale"), scale("embed_scale"),
                              norm(layer + "attention_norm"), norm(layer + "mlp_norm"),
                              linear(layer + "qkv"), linear(layer + "out"), linear(layer + "up"),
                              linear(layer + "down"), matrix(layer + "value_embed"),
                              declared[layer + "value_gate"]});
  }
  return weights;
}

}  // namespace stoker
