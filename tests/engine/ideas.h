#pragma once

#include <vector>

#include "model/decoder.h"
#include "optim/rules.h"

// Ideas as a researcher would add them to the `autoresearch` model, with public headers alone.
namespace stoker::testing {

struct ShiftedActivation : Decoder {
  using Decoder::Decoder;

  Expr activation(Expr h) override { return square(leaky_relu(h - 0.5, 0.1)); }
};

// Each head's result is normalised, and the stream's first channels say how much of it passes.
struct HeadGate : Decoder {
  using Decoder::Decoder;

  Expr attend(Expr n, Expr q, Expr k, Expr v) override {
    const Expr heads = rms(Decoder::attend(n, q, k, v), config.head_size);
    const Expr gate = linear("head_gate", slice(n, 0, 32), config.heads, from_stream());
    return heads * (2 * sigmoid(gate));
  }
};

// Each layer of the second half also gets the result of its mirror image in the first.
struct UNet : Decoder {
  using Decoder::Decoder;

  Expr trunk(Expr x0) override {
    const Expr skip = sigmoid(vector("skip", config.layers / 2, constant_init(0)));
    std::vector<Expr> results;
    Expr x = x0;
    for (int64_t index = 0; index < config.layers; ++index) {
      const int64_t mirror = config.layers - 1 - index;
      if (mirror < index) x = x + slice(skip, mirror, 1) * results[mirror];
      x = results.emplace_back(block(index, x, x0));
    }
    return x;
  }
};

// Layers with a value embedding get a second one, for each pair of neighbouring tokens.
struct HashedBigrams : Decoder {
  using Decoder::Decoder;

  Expr values(Expr n, Expr v) override {
    v = Decoder::values(n, v);
    if (!config.has_value_embedding(layer())) return v;
    const int64_t rows = 16 * config.vocab;
    const Expr hash = (earlier(tokens) * (2654435761 + 2 * layer())) ^ (tokens * 40499);
    const Expr pairs = embedding("pairs", hash % rows, rows, v.cols(), from_stream());
    const Expr gate = linear("pair_gate", slice(n, 32, 32), config.kv_heads, from_stream());
    return v + sigmoid(gate) * pairs;
  }
};

// Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).
inline Rule lion(double rate, double beta1, double beta2, double decay) {
  return [=](Update& u) {
    const Expr momentum = u.state("lion_momentum");
    const auto mixed = [&](double beta) {
      return u.setting(beta) * momentum + u.setting(1 - beta) * u.gradient;
    };
    u.set(momentum, mixed(beta2));
    const Expr direction = sign(mixed(beta1)) + u.setting(decay) * u.weights;
    return u.weights - u.setting(rate) * u.schedule * direction;
  };
}

// For OptimConfig::grouping.
inline ParameterGroup lion_for_matrices(const Parameter& parameter, const OptimConfig& optim,
                                        const ModelConfig& model) {
  if (parameter.role != Role::matrix) return preset_group(parameter, optim, model);
  return {"lion", lion(optim.lr, 0.9, 0.99, optim.weight_decay)};
}

}  // namespace stoker::testing
