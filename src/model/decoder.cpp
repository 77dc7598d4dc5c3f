#include "model/decoder.h"

#include <cmath>

namespace stoker {

using ir::Label;

namespace {

ModelConfig with_window_rotary(ModelConfig config) {
  config.rotary_base = config.window_rotary_base;
  config.rotary_scaling = RotaryScaling::none;
  return config;
}

}  // namespace

Decoder::Decoder(const ModelConfig& model)
    : ModelBuilder(model), epsilon_(setting(config.norm_epsilon)) {
  if (config.positions != Positions::learned) angles_ = rotary_angles(graph, config);
  window_angles_ = angles_ && config.window_rotary_base > 0
                       ? rotary_angles(graph, with_window_rotary(config))
                       : angles_;
  if (config.document_separator >= 0) {
    first_keys_ = document_starts(tokens, config.document_separator);
  }
}

Expr Decoder::loss() {
  const Expr x = trunk(embed());
  enter_layer(-1);
  const Expr n = norm("final_norm", x);
  const Expr weight = head();
  const Label label(graph, "head");
  return head_loss(n, weight, targets, config.vocab, config.logit_cap);
}

Expr Decoder::head() {
  if (config.tied_head) return matrix("embed", config.vocab, config.width, {}, Role::embedding);
  return matrix("head", config.vocab, config.width, normal_init(config.head_std), Role::head);
}

Expr Decoder::embed() {
  const Expr x = look_up();
  return config.embed_norm ? rms(x) : x;
}

Expr Decoder::look_up() {
  const Init init = normal_init(config.embed_std);
  Expr x = embedding("embed", tokens, config.vocab, config.width, init);
  if (config.scaled_embed) x = x * std::sqrt(static_cast<double>(config.width));
  if (config.positions == Positions::learned) {
    x = x + embedding("positions", position(), config.context, config.width, init);
  }
  return x;
}

Expr Decoder::trunk(Expr x0) {
  Expr x = x0;
  for (int64_t index = 0; index < config.layers; ++index) x = block(index, x, x0);
  return x;
}

Expr Decoder::block(int64_t index, Expr x, Expr x0) {
  if (config.embed_mix) {
    enter_layer(-1);
    const Expr keep = vector("residual_scale", config.layers,
                             constant_init(config.residual_scale_init), Role::residual_scale);
    const Expr recall = vector("embed_scale", config.layers, constant_init(config.embed_scale_init),
                               Role::embed_scale);
    enter_layer(index);
    const Label label(graph, "mix");
    x = slice(keep, index, 1) * x + slice(recall, index, 1) * x0;
  }
  enter_layer(index);
  const auto add = [&](const std::string& name, Expr branch) {
    if (config.branch_norm) branch = norm(name, branch);
    const Label label(graph, "residual");
    x = x + branch;
  };
  add("attention_branch_norm", attention(norm("attention_norm", x)));
  add("mlp_branch_norm", mlp(norm("mlp_norm", x)));
  return x;
}

Expr Decoder::attention(Expr n) {
  const int64_t queries = config.heads * config.head_size;
  const int64_t keys = config.kv_heads * config.head_size;
  const auto qkv = linears("qkv", n, {{"q", queries}, {"k", keys}, {"v", keys}}, from_stream(),
                           config.bias || config.qkv_bias);
  const Expr q = positioned(gained_heads("q_norm", qkv[0]));
  const Expr k = positioned(gained_heads("k_norm", qkv[1]));
  const Expr v = values(n, qkv[2]);
  return linear("out", attend(n, q, k, v), config.width, into_stream(), config.bias);
}

// A gain does not commute with the rotation, as the norm alone does.
Expr Decoder::gained_heads(const std::string& name, Expr x) {
  if (!config.qk_gain) return x;
  const Label label(graph, "qk_norm");
  return rms(x, config.head_size) * tile(gain(name, config.head_size), x.cols());
}

Expr Decoder::positioned(Expr x) {
  const bool is_windowed = layer() >= 0 && config.is_windowed(layer());
  if (angles_) x = rotate(x, is_windowed ? window_angles_ : angles_);
  const Label label(graph, "qk_norm");
  return config.qk_norm && !config.qk_gain ? rms(x, config.head_size) : x;
}

Expr Decoder::values(Expr n, Expr v) {
  if (!config.has_value_embedding(layer())) return v;
  const Label label(graph, "value_embed");
  const Expr entries = embedding("value_embed", tokens, config.vocab, v.cols(), from_stream());
  const Expr gate = linear("value_gate", slice(n, 0, config.gate_channels), config.kv_heads, {});
  return v + 2 * sigmoid(gate) * entries;
}

Expr Decoder::attend(Expr /*n*/, Expr q, Expr k, Expr v) {
  if (config.attention_scale > 0) {
    q = q * (config.attention_scale * std::sqrt(static_cast<double>(config.head_size)));
  }
  return ir::attention(q, k, v, config.head_size, config.window_of(layer()), first_keys_);
}

Expr Decoder::mlp(Expr n) {
  Expr h;
  if (config.has_gated_mlp()) {
    const auto parts = linears("up", n, {{"gate", config.hidden}, {"up", config.hidden}},
                               from_stream(), config.bias);
    const bool is_swiglu = config.mlp == ActivationKind::swiglu;
    const Label label(graph, is_swiglu ? "swiglu" : "geglu");
    h = (is_swiglu ? silu(parts[0]) : gelu(parts[0])) * parts[1];
  } else {
    h = activation(linear("up", n, config.hidden, from_stream(), config.bias));
  }
  return linear("down", h, config.width, into_stream(), config.bias);
}

Expr Decoder::activation(Expr h) {
  const bool is_relu = config.mlp == ActivationKind::relu_squared;
  const Label label(graph, is_relu ? "relu2" : "gelu");
  if (config.activation_shift != 0) h = h - config.activation_shift;
  if (is_relu) return square(relu(h));
  return config.mlp == ActivationKind::gelu_exact ? exact_gelu(h) : gelu(h);
}

Expr Decoder::norm(const std::string& name, Expr x) {
  if (config.norm == NormKind::rms_gainless) return rms(x);
  const Label label(graph, "norm");
  const Expr scale = gain(name, config.width);
  if (config.norm != NormKind::layer) return rms(x) * scale;
  return layer_norm(x, epsilon_) * scale + vector(name + ".bias", config.width, {});
}

Expr Decoder::gain(const std::string& name, int64_t size) {
  if (config.norm == NormKind::rms_plus_one) return 1.0 + vector(name + ".gain", size, {});
  return vector(name + ".gain", size, constant_init(1));
}

Init Decoder::from_stream() const {
  if (config.init == InitKind::normal) return normal_init(config.init_std);
  return uniform_init(std::sqrt(3.0 / static_cast<double>(config.width)));
}

Init Decoder::into_stream() const {
  if (config.init == InitKind::uniform) return constant_init(0);
  return normal_init(config.init_std / std::sqrt(2.0 * static_cast<double>(config.layers)));
}

}  // namespace stoker
