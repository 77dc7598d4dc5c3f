#include <algorithm>
#include <cmath>

#include "config/keys.h"
#include "formats/foreign_tensors.h"
#include "formats/huggingface/config.h"

namespace stoker::huggingface {
namespace {

JsonObject common_fields(const char* type, const char* model_class, const ModelConfig& model) {
  return JsonObject()
      .add("model_type", std::string(type))
      .add("architectures", std::vector<std::string>{model_class})
      .add("torch_dtype", std::string("float32"))
      .add("vocab_size", model.vocab)
      .add("tie_word_embeddings", model.tied_head);
}

JsonObject as_gpt2(const ModelConfig& model) {
  return common_fields("gpt2", "GPT2LMHeadModel", model)
      .add("n_layer", model.layers)
      .add("n_embd", model.width)
      .add("n_head", model.heads)
      .add("n_inner", model.hidden)
      .add("n_positions", model.context)
      .add("n_ctx", model.context)  // its old name, which llama.cpp reads
      .add("layer_norm_epsilon", model.norm_epsilon)
      .add("activation_function",
           std::string(model.mlp == ActivationKind::gelu_exact ? "gelu" : "gelu_new"))
      .add("attn_pdrop", 0.0)
      .add("embd_pdrop", 0.0)
      .add("resid_pdrop", 0.0);
}

JsonObject sizes_of(const ModelConfig& model) {
  return JsonObject()
      .add("num_hidden_layers", model.layers)
      .add("hidden_size", model.width)
      .add("max_position_embeddings", model.context);
}

// Adds what Llama, Qwen and Gemma name alike.
JsonObject with_rotary_shape(JsonObject fields, const ModelConfig& model) {
  fields.add_all(sizes_of(model))
      .add("num_attention_heads", model.heads)
      .add("num_key_value_heads", model.kv_heads)
      .add("head_dim", model.head_size)
      .add("intermediate_size", model.hidden)
      .add("rms_norm_eps", model.norm_epsilon)
      .add("rope_theta", model.rotary_base);
  if (model.rotary_scaling == RotaryScaling::none) return fields;

  const bool llama3 = model.rotary_scaling == RotaryScaling::llama3;
  JsonObject scaling;
  scaling.add("rope_type", std::string(llama3 ? "llama3" : "linear"))
      .add("factor", model.rotary_factor);
  if (llama3) {
    scaling.add("low_freq_factor", model.rotary_low_frequency_factor)
        .add("high_freq_factor", model.rotary_high_frequency_factor)
        .add("original_max_position_embeddings", model.rotary_original_context);
  }
  return fields.add("rope_scaling", scaling);
}

JsonObject llama_class(const ModelConfig& model) {
  if (model.qk_gain) return common_fields("qwen3", "Qwen3ForCausalLM", model);
  if (model.qkv_bias && !model.bias) return common_fields("qwen2", "Qwen2ForCausalLM", model);
  return common_fields("llama", "LlamaForCausalLM", model)
      .add("attention_bias", model.bias)
      .add("mlp_bias", model.bias);
}

JsonObject as_llama(const ModelConfig& model) {
  return with_rotary_shape(llama_class(model), model).add("hidden_act", std::string("silu"));
}

JsonObject as_gemma(const ModelConfig& model) {
  std::vector<std::string> layer_types;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    layer_types.emplace_back(model.is_windowed(layer) ? "sliding_attention" : "full_attention");
  }
  const int64_t query_divisor =
      model.attention_scale > 0
          ? std::llround(std::clamp(std::pow(model.attention_scale, -2), 1.0, 1e9))
          : model.head_size;
  JsonObject fields = common_fields("gemma3_text", "Gemma3ForCausalLM", model);
  if (model.logit_cap > 0) fields.add("final_logit_softcapping", model.logit_cap);
  return with_rotary_shape(fields, model)
      .add("hidden_activation", std::string("gelu_pytorch_tanh"))
      .add("query_pre_attn_scalar", query_divisor)
      .add("layer_types", layer_types)
      .add("sliding_window", model.window + 1)
      .add("rope_local_base_freq",
           model.window_rotary_base > 0 ? model.window_rotary_base : model.rotary_base);
}

JsonObject as_ours(const ModelConfig& model) {
  Config config{.model = model};
  JsonObject options;
  for (const Key& key : stored_model_keys(config)) {
    const JsonView value = JsonView::parse(key.toml(), std::string(key.name));
    options.add(key.leaf(), value.text()).add(key.leaf(), value.boolean());
    if (value.integer()) {
      options.add(key.leaf(), value.integer());
    } else {
      options.add(key.leaf(), value.number());
    }
  }
  return common_fields("stoker", "StokerForCausalLM", model)
      .add_all(sizes_of(model))
      .add("auto_map",
           JsonObject()
               .add("AutoConfig", std::string("modeling_stoker.StokerConfig"))
               .add("AutoModelForCausalLM", std::string("modeling_stoker.StokerForCausalLM")))
      .add("use_cache", false)
      .add("stoker_format", 1)
      .add("stoker", options);
}

}  // namespace

WrittenConfig write_config(const ModelConfig& model) {
  // transformers' classes insist on this, whatever the size of a head.
  if (model.width % model.heads == 0) {
    for (const JsonObject& fields : {as_gpt2(model), as_llama(model), as_gemma(model)}) {
      const Architecture read_back = parse_config(fields.line(), "config.json");
      if (same_function(read_back.model, model)) return {read_back.layout, fields};
    }
  }
  return {Layout::stoker, as_ours(model)};
}

}  // namespace stoker::huggingface
