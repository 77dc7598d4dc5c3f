#include "optim/rules.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "core/error.h"

namespace stoker {
namespace {

Expr input(ir::Graph& graph, int64_t number, ir::Shape shape, const std::string& name) {
  return make(graph, {.op = ir::Op::input, .shape = shape, .a = number, .name = name});
}

Expr running_mean(Update& u, const char* name, double beta, Expr fresh) {
  const Expr old = u.state(name);
  return u.set(old, u.setting(beta) * old + u.setting(1 - beta) * fresh);
}

// 1 - beta^step, without the cancellation of the first steps.
Expr correction(Update& u, double beta) { return -expm1(u.step * u.setting(std::log(beta))); }

}  // namespace

Expr ParameterGroup::schedule_in(const Update& update) const {
  const Expr own = schedule ? schedule(update.progress) : update.schedule;
  return ceiling ? minimum(own, ceiling(update.progress)) : own;
}

Update::Update(int64_t cols) {
  graph.origin.phase = Phase::update;
  const Expr all = input(graph, kSettings, {1, sizeof(UpdateSettings) / sizeof(float)}, "settings");
  const auto field = [&](size_t offset) {
    return slice(all, static_cast<int64_t>(offset / sizeof(float)), 1);
  };
  weights = input(graph, kWeights, {ir::kTokens, cols}, "weights");
  gradient = input(graph, kGradient, {ir::kTokens, cols}, "gradient") *
             field(offsetof(UpdateSettings, gradient_scale));
  step = field(offsetof(UpdateSettings, step));
  progress = field(offsetof(UpdateSettings, progress));
  schedule = field(offsetof(UpdateSettings, schedule));
}

Expr Update::state(const std::string& name) {
  const auto index = std::ranges::find(states, name) - states.begin();
  if (index == std::ssize(states)) states.push_back(name);
  return input(graph, kFirstState + index, weights.shape(), name);
}

Expr Update::set(Expr state, Expr value) {
  if (state.node().op != ir::Op::input) fail_input("a rule can set only what state() gave it");
  const ir::Id whole = broadcast(value, state.shape()).id;
  graph.roots.push_back(graph.add({ir::Op::output, {whole}, state.shape(), state.node().a}));
  return value;
}

Rule adamw(double rate, double beta1, double beta2, double epsilon, double decay) {
  return [=](Update& u) {
    const ir::Label label(u.graph, "adamw");
    const Expr m = running_mean(u, "adam_m", beta1, u.gradient);
    const Expr v = running_mean(u, "adam_v", beta2, square(u.gradient));
    const Expr now = u.setting(rate) * u.schedule;
    return u.weights * (1 - now * u.setting(decay)) -
           now / correction(u, beta1) * m /
               (sqrt(v * (1 / correction(u, beta2))) + u.setting(epsilon));
  };
}

Rule rmsprop(double rate, double beta2, double epsilon) {
  return [=](Update& u) {
    const ir::Label label(u.graph, "rmsprop");
    const Expr v = running_mean(u, "rmsprop_v", beta2, square(u.gradient));
    const Expr size = sqrt(v * (1 / correction(u, beta2))) + u.setting(epsilon);
    return u.weights - u.setting(rate) * u.schedule * u.gradient / size;
  };
}

std::function<Expr(Expr)> trapezoid(double warmdown, double last) {
  return [=](Expr progress) {
    ir::Graph& graph = *progress.graph;
    const Expr fallen = maximum(progress - setting(graph, 1 - warmdown), 0);
    return 1 - fallen * setting(graph, warmdown > 0 ? (1 - last) / warmdown : 0);
  };
}

MuonRule muon_rule(const OptimConfig& config) {
  return {.rate = static_cast<float>(config.lr),
          .beta2 = static_cast<float>(config.muon_beta2),
          .iterations = static_cast<int32_t>(config.muon_iterations),
          .norm_margin = static_cast<float>(config.muon_norm_margin),
          .balance_rows = config.muon_balance_rows,
          .fixed_norm = config.muon_fixed_norm};
}

ParameterGroup preset_group(const Parameter& parameter, const OptimConfig& config,
                            const ModelConfig& model) {
  if (config.kind == OptimizerKind::muon && model.family == Family::nanochat) {
    return nanochat_group(parameter, config, model);
  }
  return group_by_role(parameter, config, model);
}

ParameterGroup group_by_role(const Parameter& parameter, const OptimConfig& config,
                             const ModelConfig& model) {
  const auto group = [&](const char* name, double rate, double beta1, double decay = 0) {
    return ParameterGroup{name, adamw(rate, beta1, config.beta2, config.epsilon, decay)};
  };
  if (parameter.role == Role::table) {
    return {"table", rmsprop(config.table_lr, config.table_beta2, config.epsilon),
            trapezoid(config.table_warmdown, config.final_lr_share)};
  }
  // A table that is also the head cannot bear the embedding's far higher rate.
  const Role role = model.tied_head && parameter.name == "embed" ? Role::head : parameter.role;
  if (config.kind == OptimizerKind::adamw) {
    const bool decays = role == Role::matrix || role == Role::embedding || role == Role::head;
    return decays ? group("decayed", config.lr, config.beta1, config.weight_decay)
                  : group("undecayed", config.lr, config.beta1);
  }
  const double by_width = std::sqrt(config.reference_width / static_cast<double>(model.width));
  switch (role) {
    case Role::embedding:
      return group("embedding", config.embed_lr * by_width, config.beta1);
    case Role::head:
      return group("head", config.head_lr * by_width, config.beta1);
    case Role::vector:
      return group("vector", config.vector_lr * by_width, config.beta1);
    case Role::residual_scale:
      return group("residual_scale", config.residual_scale_lr, config.beta1);
    case Role::embed_scale:
      return group("embed_scale", config.embed_scale_lr, config.embed_scale_beta1);
    case Role::matrix:
    case Role::table:
      break;
  }
  ParameterGroup matrices{.name = "matrix", .muon = muon_rule(config)};
  if (config.muon_warmdown > 0)
    matrices.ceiling = trapezoid(config.muon_warmdown, config.final_lr_share);
  return matrices;
}

}  // namespace stoker
