#pragma once

#include <cstdint>

namespace stoker {

enum class OptimizerKind : uint8_t {
  adamw,  // one rate for everything
  muon,   // Muon for the layers' matrices; AdamW, with a rate for each role, for the rest
};

enum class ScheduleKind : uint8_t {
  cosine,
  linear,
  constant,
  wsd,        // holds, then falls by 1 - sqrt(progress) over the last `warmdown` of the budget
  trapezoid,  // holds, then falls linearly over the last `warmdown` of the budget
};

enum class DecaySchedule : uint8_t { linear, cosine };

struct ModelConfig;
struct OptimConfig;
struct Parameter;
struct ParameterGroup;

// What decides how each parameter is trained; see optim/rules.h.
using Grouping = ParameterGroup (*)(const Parameter&, const OptimConfig&, const ModelConfig&);

// Each field is the config key optim.<name>.
struct OptimConfig {
  OptimizerKind kind = OptimizerKind::adamw;
  double lr = 6e-4;  // AdamW's rate; with Muon, the matrices' rate
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;  // AdamW: matrices and tables. Muon: its matrices, falling to 0
  double clip = 1;            // of the gradient's global norm; 0: none

  ScheduleKind schedule = ScheduleKind::cosine;
  int64_t warmup_steps = 0;
  double warmdown = 0.5;
  double final_lr_share = 0;

  // With Muon alone. The first three are multiplied by sqrt(reference_width / width).
  double embed_lr = 0.6;
  double head_lr = 0.004;
  double vector_lr = 0.004;  // gains and biases
  double reference_width = 768;
  double residual_scale_lr = 0.005;
  double embed_scale_lr = 0.5;
  double embed_scale_beta1 = 0.96;
  double muon_momentum_start = 0.85;
  double muon_momentum = 0.95;
  int64_t muon_momentum_steps = 300;
  double muon_beta2 = 0.95;
  int64_t muon_iterations = 5;

  Grouping grouping = nullptr;  // has no key. Null: preset_group

  double muon_norm_margin = 1.02;
  bool muon_balance_rows = false;
  bool muon_fixed_norm = false;
  double muon_momentum_end = 0;  // reached over the warm-down; 0: the momentum does not fall
  DecaySchedule decay_schedule = DecaySchedule::linear;
  bool round_warmdown = false;  // trapezoid falls for a whole number of steps

  double muon_warmdown = 0;
  double table_lr = 0.3;
  double table_beta2 = 0.999;
  double table_warmdown = 0;
  double average = 0;

  bool operator==(const OptimConfig&) const = default;
};

}  // namespace stoker
