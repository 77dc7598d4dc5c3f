#include <cmath>

#include "optim/rules.h"

namespace stoker {

ParameterGroup nanochat_group(const Parameter& parameter, const OptimConfig& config,
                              const ModelConfig& model) {
  const auto group = [&](const char* name, double rate, double beta2, double decay) {
    return ParameterGroup{name, adamw(rate, config.beta1, beta2, config.epsilon, decay)};
  };
  const double by_width = std::sqrt(config.reference_width / static_cast<double>(model.width));
  const std::string& name = parameter.name;
  if (name == (model.tied_head ? "embed" : "head")) {
    return group("head", config.head_lr * by_width, 0.96, 0.01);
  }
  if (name == "embed") return group("embed", config.embed_lr * by_width, 0.995, 0.001);
  if (name.ends_with(".value_embed")) {
    return group("value_embed", config.embed_lr * by_width / 2, 0.995, 0.01);
  }
  if (name == "residual_scale") {
    return group("residual_scale", config.residual_scale_lr, config.beta2, 0.05);
  }
  if (name == "smear_gate" || name == "smear_scale" || name == "backout_scale") {
    return group("smear", 0.2, config.beta2, 0);
  }
  return group_by_role(parameter, config, model);
}

}  // namespace stoker
