#include "model/nanochat.h"

#include <algorithm>

namespace stoker {

using ir::Label;

Expr Nanochat::gate(const std::string& name, Expr x, int64_t channels, int64_t outputs) {
  const Expr first = slice(x, 0, std::min(channels, x.cols()));
  return sigmoid(linear(name, first, outputs, uniform_init(0, 0.02)));
}

// Each token takes in a gated share of the one before it.
Expr Nanochat::embed() {
  const Expr x = Decoder::embed();
  const Label label(graph, "smear");
  const Expr share = vector("smear_scale", 1, {});
  return x + share * gate("smear_gate", x, 24, 1) * shift(x, 1);
}

// The head sees the stream less a share of what it was half-way up.
Expr Nanochat::trunk(Expr x0) {
  const Expr share = vector("backout_scale", 1, constant_init(0.2));
  if (config.embed_mix) {  // block() finds these declared, with a start for each layer
    const double keep = config.residual_scale_init, recall = config.embed_scale_init;
    vector("residual_scale", config.layers, ramp_init(keep, keep - 0.1), Role::residual_scale);
    vector("embed_scale", config.layers, ramp_init(recall, recall / 4), Role::embed_scale);
  }
  Expr x = x0, middle;
  for (int64_t index = 0; index < config.layers; ++index) {
    x = block(index, x, x0);
    if (index == config.layers / 2) middle = x;
  }
  enter_layer(-1);
  const Label label(graph, "backout");
  return x - share * middle;
}

Expr Nanochat::values(Expr n, Expr v) {
  if (!config.has_value_embedding(layer())) return v;
  const Label label(graph, "value_embed");
  const Expr entries = embedding("value_embed", tokens, config.vocab, v.cols(), from_stream());
  return v + 3 * gate("value_gate", n, config.gate_channels, config.kv_heads) * entries;
}

Expr Nanochat::positioned(Expr x) {
  x = Decoder::positioned(x);
  const Label label(graph, "qk_norm");
  return 1.2 * x;
}

Expr Nanochat::mlp(Expr n) {
  if (config.has_gated_mlp()) return Decoder::mlp(n);
  Init smaller = from_stream();
  smaller.amount *= 0.4;
  const Expr h = activation(linear("up", n, config.hidden, smaller, config.bias));
  return linear("down", h, config.width, into_stream(), config.bias);
}

}  // namespace stoker
