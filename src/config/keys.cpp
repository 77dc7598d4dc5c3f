#include "config/keys.h"

#include <iterator>

namespace stoker {
namespace {

// These bounds keep every product of sizes within 64 bits.
constexpr int64_t kMostLayers = 1024;
constexpr int64_t kMostChannels = int64_t{1} << 20;
constexpr int64_t kMostPositions = int64_t{1} << 24;
constexpr int64_t kMostIds = int64_t{1} << 24;
constexpr int64_t kMostBatchTokens = int64_t{1} << 30;
constexpr int64_t kMostCount = int64_t{1} << 53;

constexpr unsigned kFree = Key::kFreeOnResume;
constexpr unsigned kLater = Key::kLater;
constexpr unsigned kSize = Key::kSize;
constexpr unsigned kDerivedSize = Key::kSize | Key::kDerived;

Key::Number<int64_t> whole(int64_t& field, int64_t least = 0, int64_t most = kMostCount) {
  return {&field, least, most};
}

Key::Number<double> real(double& field, double least = 0, double most = 1e30) {
  return {&field, least, most};
}

Key::Number<double> positive(double& field) { return real(field, 1e-30); }
Key::Number<double> share(double& field) { return real(field, 0, 1); }
Key::Number<double> beta(double& field) { return real(field, 0, 0.999999); }

template <typename Enum>
Key::Choice choice(Enum& field, std::vector<std::string_view> names) {
  static_assert(sizeof(Enum) == 1);
  return {reinterpret_cast<uint8_t*>(&field), std::move(names)};
}

std::vector<Key> shape_keys(ModelConfig& m) {
  return {
      {"model.family", choice(m.family, {"decoder", "nanochat", "frontier"}),
       "which built-in model these keys describe: decoder, nanochat or frontier", kLater},
      {"model.layers", whole(m.layers, 1, kMostLayers), "transformer blocks"},
      {"model.width", whole(m.width, 1, kMostChannels), "channels of the residual stream", kSize},
      {"model.heads", whole(m.heads, 1, 1024), "query heads", kDerivedSize},
      {"model.kv_heads", whole(m.kv_heads, 1, 1024), "key and value heads", kDerivedSize},
      {"model.head_size", whole(m.head_size, 1, 1024), "channels of one head", kDerivedSize},
      {"model.hidden", whole(m.hidden, 1, kMostChannels), "channels of the MLP", kDerivedSize},
      {"model.vocab", whole(m.vocab, 2, kMostIds), "token ids", kDerivedSize},
      {"model.context", whole(m.context, 1, kMostPositions), "the longest sequence", kSize},
      {"model.window", whole(m.window, 0, kMostPositions),
       "earlier keys that a query of a windowed layer sees", kDerivedSize},
      {"model.window_pattern", Key::Word{&m.window_pattern, true},
       "S (windowed) and L (full), repeated over the layers"},
      {"model.full_last_layer", &m.full_last_layer, "the last layer is full, whatever the pattern",
       kLater},
  };
}

std::vector<Key> option_keys(ModelConfig& m) {
  return {
      {"model.norm", choice(m.norm, {"layer", "rms", "rms_gainless", "rms_plus_one"}),
       "layer, rms, rms_gainless or rms_plus_one"},
      {"model.branch_norm", &m.branch_norm, "a norm follows attention and the MLP too", kLater},
      {"model.norm_epsilon", positive(m.norm_epsilon), "added to a norm's variance"},
      {"model.mlp", choice(m.mlp, {"", "relu2", "gelu", "swiglu", "gelu_exact", "geglu"}),
       "relu2, gelu, gelu_exact, swiglu or geglu"},
      {"model.bias", &m.bias, "biases on every projection in the layers"},
      {"model.qkv_bias", &m.qkv_bias, "biases on q, k and v alone"},
      {"model.tied_head", &m.tied_head, "the head shares the embedding's table"},
      {"model.logit_cap", real(m.logit_cap), "logits become cap * tanh(logits / cap); 0: off"},
      {"model.positions", choice(m.positions, {"learned", "rotary", "rotary_reversed"}),
       "learned, rotary (Llama's direction) or rotary_reversed"},
      {"model.rotary_base", real(m.rotary_base, 1), "base of the rotary frequencies"},
      {"model.rotary_scaling", choice(m.rotary_scaling, {"none", "linear", "llama3"}),
       "none, linear or llama3"},
      {"model.rotary_factor", positive(m.rotary_factor), "how far scaling stretches positions"},
      {"model.rotary_low_frequency_factor", positive(m.rotary_low_frequency_factor),
       "of llama3 scaling"},
      {"model.rotary_high_frequency_factor", positive(m.rotary_high_frequency_factor),
       "of llama3 scaling"},
      {"model.rotary_original_context", whole(m.rotary_original_context, 1, kMostPositions),
       "of llama3 scaling", kSize},
      {"model.window_rotary_base", real(m.window_rotary_base),
       "windowed layers' own base, with no scaling; 0: as the others", kLater},
      {"model.qk_norm", &m.qk_norm, "RMSNorm on each head of q and k"},
      {"model.qk_gain", &m.qk_gain, "qk_norm has gains, and comes before the rotation", kLater},
      {"model.attention_scale", real(m.attention_scale),
       "multiplies the scores; 0: 1 / sqrt(head_size)", kLater},
      {"model.scaled_embed", &m.scaled_embed, "the embedding is multiplied by sqrt(width)", kLater},
      {"model.embed_norm", &m.embed_norm, "a gainless RMSNorm after the embedding"},
      {"model.embed_mix", &m.embed_mix, "each layer starts from a mix of stream and embedding"},
      {"model.value_embeddings", &m.value_embeddings,
       "gated token tables added to v in every second layer"},
      {"model.gate_channels", whole(m.gate_channels, 1, kMostChannels),
       "channels that the value gate reads", Key::kDerived},
      {"model.document_separator", whole(m.document_separator, -1, kMostIds),
       "a token id that hides all keys before it; -1: none"},
      {"model.init", choice(m.init, {"normal", "uniform"}),
       "normal, or uniform by fan-in with zero output projections"},
      {"model.init_std", real(m.init_std), "deviation of the matrices under normal"},
      {"model.embed_std", real(m.embed_std), "starting deviation of the embedding"},
      {"model.head_std", real(m.head_std), "starting deviation of an untied head"},
      {"model.residual_scale_init", real(m.residual_scale_init, -1e30),
       "starting weight of the stream in embed_mix"},
      {"model.embed_scale_init", real(m.embed_scale_init, -1e30),
       "starting weight of the embedding in embed_mix"},
  };
}

std::vector<Key> frontier_keys(ModelConfig& m) {
  return {
      {"model.input_ngrams", Key::Word{&m.input_ngrams},
       "a digit for each n-gram table that is added to the embedding; 0: none", kLater},
      {"model.value_ngrams", Key::Word{&m.value_ngrams},
       "a digit for each layer, repeated: the n-grams added to its v; 0: none", kLater},
      {"model.ngram_rows", whole(m.ngram_rows, 0, kMostBatchTokens),
       "rows of each n-gram table; 0: no tables", kDerivedSize | kLater},
      {"model.match", whole(m.match, 0, 1024),
       "embed what followed the longest earlier match, of up to this many tokens", kLater},
      {"model.near_match", whole(m.near_match, 0, 1024), "the same for a second, shorter match",
       kLater},
      {"model.match_pointer", &m.match_pointer, "a gate raises the logits of the matches' tokens",
       kLater},
      {"model.key_shift", &m.key_shift, "in full layers, half of k comes from the token before",
       kLater},
      {"model.head_norm", &m.head_norm, "RMSNorm on each head of attention's result", kLater},
      {"model.head_gate", &m.head_gate, "a gate on each head of attention's result", kLater},
      {"model.mlp_output_norm", &m.mlp_output_norm, "RMSNorm on the MLP's result", kLater},
      {"model.activation_shift", real(m.activation_shift, -1e30),
       "subtracted before the activation", kLater},
  };
}

std::vector<Key> optim_keys(OptimConfig& o) {
  return {
      {"optim.kind", choice(o.kind, {"adamw", "muon"}),
       "adamw, or muon for the layers' matrices and AdamW for the rest"},
      {"optim.lr", real(o.lr), "peak rate; with muon, that of the matrices"},
      {"optim.beta1", beta(o.beta1), "AdamW's first beta"},
      {"optim.beta2", beta(o.beta2), "AdamW's second beta"},
      {"optim.epsilon", positive(o.epsilon), "AdamW's epsilon"},
      {"optim.weight_decay", real(o.weight_decay),
       "of matrices and tables; with muon, of its matrices, falling to 0"},
      {"optim.decay_schedule", choice(o.decay_schedule, {"linear", "cosine"}),
       "with muon: how that decay falls, linear or cosine"},
      {"optim.clip", real(o.clip), "limit on the gradient's global norm; 0: none"},
      {"optim.schedule", choice(o.schedule, {"cosine", "linear", "constant", "wsd", "trapezoid"}),
       "cosine, linear, constant, wsd or trapezoid"},
      {"optim.warmup_steps", whole(o.warmup_steps), "warm-up in steps, in place of train.warmup"},
      {"optim.warmdown", share(o.warmdown), "share of the budget in which wsd and trapezoid fall"},
      {"optim.round_warmdown", &o.round_warmdown, "trapezoid falls for a whole number of steps"},
      {"optim.muon_warmdown", share(o.muon_warmdown),
       "with muon: a longer, linear fall for its matrices; 0: none"},
      {"optim.average", share(o.average),
       "the model is the mean of the weights over this last share of the budget"},
      {"optim.table_lr", real(o.table_lr), "RMSProp's rate for sparse tables"},
      {"optim.table_beta2", beta(o.table_beta2), "its beta, for each step that reads a row"},
      {"optim.table_warmdown", share(o.table_warmdown),
       "share of the budget in which that rate falls"},
      {"optim.final_lr_share", share(o.final_lr_share), "the last rate, as a share of the peak"},
      {"optim.embed_lr", real(o.embed_lr), "with muon: rate of the embedding tables"},
      {"optim.head_lr", real(o.head_lr), "with muon: rate of the head"},
      {"optim.vector_lr", real(o.vector_lr), "with muon: rate of gains and biases"},
      {"optim.reference_width", positive(o.reference_width),
       "the three rates above are multiplied by sqrt(this / width)"},
      {"optim.residual_scale_lr", real(o.residual_scale_lr), "with muon: rate of residual_scale"},
      {"optim.embed_scale_lr", real(o.embed_scale_lr), "with muon: rate of embed_scale"},
      {"optim.embed_scale_beta1", beta(o.embed_scale_beta1), "with muon: its first beta"},
      {"optim.muon_momentum_start", beta(o.muon_momentum_start), "Muon's momentum at step 1"},
      {"optim.muon_momentum", beta(o.muon_momentum), "Muon's momentum after its rise"},
      {"optim.muon_momentum_steps", whole(o.muon_momentum_steps), "steps from one to the other"},
      {"optim.muon_momentum_end", beta(o.muon_momentum_end),
       "what it falls to over optim.warmdown; 0: it does not fall"},
      {"optim.muon_beta2", beta(o.muon_beta2), "beta of Muon's row or column variances"},
      {"optim.muon_iterations", whole(o.muon_iterations, 1, std::size(kPolarExpress)),
       "orthogonalising iterations"},
      {"optim.muon_norm_margin", real(o.muon_norm_margin, 1, 100),
       "they start from the update over this many times its norm"},
      {"optim.muon_balance_rows", &o.muon_balance_rows,
       "before them, every row gets the same norm"},
      {"optim.muon_fixed_norm", &o.muon_fixed_norm,
       "after them, the update gets the norm of an orthogonal matrix"},
  };
}

std::vector<Key> train_keys(TrainConfig& t) {
  return {
      {"train.steps", whole(t.steps), "budget in optimizer steps", Key::kBudget},
      {"train.tokens", whole(t.tokens), "budget in tokens, rounded up to a step", Key::kBudget},
      {"train.seconds", real(t.seconds), "budget in seconds of training",
       Key::kBudget | Key::kSeconds},
      {"train.untimed_steps", whole(t.untimed_steps), "first steps that the clock leaves out"},
      {"train.warmup", share(t.warmup), "warm-up as a share of the budget"},
      {"train.batch_tokens", whole(t.batch_tokens, 1, kMostBatchTokens),
       "tokens of one optimizer step", kSize},
      {"train.batch_doublings", whole(t.batch_doublings, 0, 4),
       "the batch starts smaller, and doubles this often"},
      {"train.window_doublings", whole(t.window_doublings, 0, 4),
       "the same for what each attention sees"},
      {"train.growth", share(t.growth), "share of the budget by which both are fully grown"},
      {"train.sequence_length", whole(t.sequence_length, 1, kMostPositions),
       "tokens of a training sequence, at most model.context", kDerivedSize},
      {"train.micro_batch", whole(t.micro_batch, 0, kMostBatchTokens),
       "sequences of one pass; 0: chosen to fit", kDerivedSize | kFree},
      {"train.recompute", choice(t.recompute, {"auto", "none", "activations", "layers"}),
       "auto, none, activations or layers", kFree},
      {"train.memory_gib", real(t.memory_gib, 0, 1e9), "cap on device memory; 0: what is free",
       kFree | Key::kGibibytes},
      {"train.zero", whole(t.zero, 0, 1),
       "1: ranks split the optimizer's state; 0: each has it all", kFree},
      {"train.device", Key::Word{&t.device}, "auto, cpu, cuda or cuda:N", kFree},
      {"train.precision", choice(t.precision, {"auto", "fp32", "bf16", "fp8", "fastest"}),
       "auto (bf16, or fp32 on the CPU), fp32, bf16, fp8, or fastest (fp8 where it wins, else "
       "auto)",
       kFree},
      {"train.fastest", choice(t.fastest, {"auto", "bf16", "fp8"}),
       "what precision=fastest takes where FP8 could run: auto (the faster one), bf16 or fp8",
       kFree},
      {"train.fp8_head", &t.fp8_head, "with fp8, the head's matmuls are in FP8 too", kFree},
      {"train.attention", Key::Word{&t.attention}, "auto, hopper, cudnn or portable", kFree},
      {"train.kernels", choice(t.kernels, {"auto", "portable"}),
       "auto, or portable: only the kernels that every card has", kFree},
      {"train.check_kernels", &t.check_kernels,
       "compare a GPU's kernels with the CPU before the first step", kFree},
      {"train.fuse", &t.fuse, "fuse ops into their neighbours' kernels", kFree},
      {"train.seed", whole(t.seed), "of the starting weights and the order of the data"},
      {"train.deterministic", &t.deterministic, "the same bits on every run and across a resume",
       kFree},
      {"train.max_loss", positive(t.max_loss), "a higher loss stops the run as failed", kFree},
      {"train.skip_loss_z", real(t.skip_loss_z),
       "skip an update whose loss has a higher z-score; 0: off", kFree},
      {"train.skip_gradient_z", real(t.skip_gradient_z), "the same for the gradient's norm", kFree},
      {"train.spike_window", whole(t.spike_window, 2, 4096), "steps that those z-scores look back",
       kFree},
      {"train.dollars_per_hour", real(t.dollars_per_hour), "the machine's price, for cost_usd",
       kFree},
      {"train.tensorboard", &t.tensorboard, "also write TensorBoard events", kFree},
      {"train.wandb", &t.wandb, "also log to Weights & Biases", kFree},
  };
}

std::vector<Key> run_keys(Config& c) {
  return {
      {"data.order", choice(c.data.order, {"shuffled", "sequential"}), "shuffled or sequential"},
      {"eval.every_steps", whole(c.eval.every_steps), "validation period; 0: only at the end",
       kFree},
      {"eval.at_start", &c.eval.at_start, "validate before the first step too", kFree},
      {"eval.tokens", whole(c.eval.tokens), "most tokens that a validation reads; 0: all", kFree},
      {"eval.core_every_steps", whole(c.eval.core_every_steps),
       "with --core: its period; 0: only at the end", kFree},
      {"eval.core_questions", whole(c.eval.core_questions),
       "with train --core: most questions of each task; 0: all", kFree},
      {"checkpoint.every_steps", whole(c.checkpoint.every_steps), "period in steps; 0: off", kFree},
      {"checkpoint.every_seconds", real(c.checkpoint.every_seconds), "period in seconds; 0: off",
       kFree | Key::kSeconds},
      {"checkpoint.keep", whole(c.checkpoint.keep), "how many to keep; 0: write none", kFree},
      {"checkpoint.before_warmdown", &c.checkpoint.before_warmdown,
       "also keep one from where the rate starts to fall, for --from", kFree},
  };
}

}  // namespace

std::vector<Key> keys_of(Config& config) {
  std::vector<Key> keys;
  for (const std::vector<Key>& part :
       {shape_keys(config.model), option_keys(config.model), frontier_keys(config.model),
        optim_keys(config.optim), train_keys(config.train), run_keys(config)}) {
    keys.insert(keys.end(), part.begin(), part.end());
  }
  return keys;
}

std::vector<Key> stored_model_keys(Config& config) {
  Config defaults;
  const std::vector<Key> usual = keys_of(defaults);
  std::vector<Key> keys = keys_of(config);
  std::erase_if(keys, [&](const Key& key) {
    return key.section() != "model" ||
           (key.has(kLater) && key.toml() == find_key(usual, key.name).toml());
  });
  return keys;
}

}  // namespace stoker
