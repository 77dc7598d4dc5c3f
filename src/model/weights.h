#pragma once

#include <vector>

#include "model/builder.h"

namespace stoker {

struct NormWeights {
  Value gain, bias;
};

struct LinearWeights {
  Value matrix;  // (outputs, inputs)
  Value bias;
};

struct LayerWeights {
  Value residual_scale, embed_scale;
  NormWeights attention_norm, mlp_norm;
  LinearWeights qkv, out, up, down;  // for SwiGLU, `up` is the gate's rows and then the up rows
  Value value_embed, value_gate;
};

// A model's parameters. The other fields say where those with the Decoder's names lie, for programs
// that read them; whatever a model does not have is absent.
struct Weights {
  Parameters parameters;
  Value embed, positions;
  std::vector<LayerWeights> layers;
  NormWeights final_norm;
  Value head;
};

// Matrices and tables are in `compute_type`.
Weights weights_of(const TracedModel& model, const ModelConfig& config, DType compute_type);

inline Weights declare_weights(const ModelConfig& config, DType compute_type) {
  return weights_of(trace(config), config, compute_type);
}

}  // namespace stoker
