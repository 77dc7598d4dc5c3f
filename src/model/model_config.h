#pragma once

#include <memory>
#include <string>

#include "core/kinds.h"

namespace stoker {

enum class NormKind : uint8_t {
  layer,         // LayerNorm with a gain and a bias
  rms,           // RMSNorm with a gain
  rms_gainless,  // RMSNorm alone
  rms_plus_one,  // RMSNorm times 1 + gain, with gains that start at 0
};

enum class ActivationKind : uint8_t {
  none,
  relu_squared,
  gelu,    // the tanh approximation
  swiglu,  // silu(gate) * up
  gelu_exact,
  geglu,  // gelu(gate) * up, with the tanh approximation
};

enum class Positions : uint8_t {
  learned,
  rotary,           // Llama's direction
  rotary_reversed,  // autoresearch's
};

enum class RotaryScaling : uint8_t { none, linear, llama3 };

enum class InitKind : uint8_t {
  normal,   // N(0, init_std), less for the projections into the residual stream
  uniform,  // uniform by fan-in, with those projections zero
};

// The models that are built in. Each is the Decoder, or derives from it.
enum class Family : uint8_t { decoder, nanochat, frontier };

struct CapturedModel;
struct ModelConfig;
struct TracedModel;

// What builds a model from its config, such as define<MyDecoder>.
using ModelDefinition = TracedModel (*)(const ModelConfig&);

// Every option of the decoder, fully resolved. Each field is the config key model.<name>.
struct ModelConfig {
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t hidden = 0;
  int64_t vocab = 0;
  int64_t context = 0;
  int64_t window = 0;
  std::string window_pattern = "L";  // repeats: S windowed, L full

  NormKind norm = NormKind::rms;
  double norm_epsilon = 1e-5;
  ActivationKind mlp = ActivationKind::swiglu;
  bool bias = false;      // on every projection in the layers
  bool qkv_bias = false;  // on q, k and v alone
  bool tied_head = false;
  double logit_cap = 0;  // 0: none

  Positions positions = Positions::rotary;
  double rotary_base = 10000;
  RotaryScaling rotary_scaling = RotaryScaling::none;
  double rotary_factor = 1;
  double rotary_low_frequency_factor = 1;  // these three are llama3's
  double rotary_high_frequency_factor = 4;
  int64_t rotary_original_context = 8192;
  bool qk_norm = false;

  bool embed_norm = false;        // a gainless RMSNorm follows the embedding
  bool embed_mix = false;         // each layer starts from a learned mix of stream and embedding
  bool value_embeddings = false;  // in the layers with the last layer's parity
  int64_t gate_channels = 32;
  int64_t document_separator = -1;  // a token that hides all keys before it; -1: none

  InitKind init = InitKind::normal;
  double init_std = 0.02;
  double embed_std = 0.02;
  double head_std = 0.02;
  double residual_scale_init = 1;
  double embed_scale_init = 0.1;

  ModelDefinition definition = nullptr;           // has no key. Null: the family's
  std::shared_ptr<const CapturedModel> captured;  // nor has this: a model from PyTorch, as IR

  bool full_last_layer = true;    // whatever window_pattern says
  double window_rotary_base = 0;  // windowed layers' own, with no scaling; 0: as the other layers
  bool qk_gain = false;           // qk_norm has gains, and comes before the rotation
  double attention_scale = 0;     // multiplies the scores; 0: 1 / sqrt(head_size)
  bool branch_norm = false;       // a norm follows attention and the MLP too
  bool scaled_embed = false;      // the embedding is multiplied by sqrt(width)
  Family family = Family::decoder;

  // The parts of Family::frontier. The two lists have a digit for each n-gram's order, or 0.
  std::string input_ngrams = "0";
  std::string value_ngrams = "0";  // repeats over the layers
  int64_t ngram_rows = 0;          // of each table; 0: there are none
  int64_t match = 0;               // the longest run of tokens that is looked for earlier on
  int64_t near_match = 0;          // the same; a short one finds a more recent run
  bool match_pointer = false;
  bool key_shift = false;
  bool head_norm = false;
  bool head_gate = false;
  bool mlp_output_norm = false;
  double activation_shift = 0;

  bool operator==(const ModelConfig&) const = default;

  bool is_windowed(int64_t layer) const;
  // Query i of this layer sees keys i - window_of(layer) ... i.
  int64_t window_of(int64_t layer) const;
  bool has_value_embedding(int64_t layer) const;
  bool has_gated_mlp() const;
  int64_t padded_vocab() const;
};

// Throws InputError, naming the keys and the fix, when no model has this shape.
void validate(const ModelConfig& config);

}  // namespace stoker
