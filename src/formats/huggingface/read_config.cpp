#include <algorithm>
#include <cmath>
#include <set>

#include "config/settings.h"
#include "core/error.h"
#include "core/spelling.h"
#include "formats/foreign_tensors.h"
#include "formats/huggingface/config.h"

namespace stoker::huggingface {
namespace {

// These describe the file, generation, other heads or the first weights, and change no logit.
constexpr const char* kDescriptiveFields =
    " _name_or_path _num_labels _attn_implementation_autoset architectures transformers_version"
    " transformers.js_config unsloth_version unsloth_fixed dtype torch_dtype use_cache return_dict"
    " bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id tokenizer_class"
    " initializer_range gradient_checkpointing pretraining_tp is_llama_config id2label label2id"
    " task_specific_params do_sample max_length temperature top_k top_p output_past n_ctx"
    " output_attentions output_hidden_states reorder_and_upcast_attn summary_activation"
    " summary_first_dropout summary_proj_to_labels summary_type summary_use_proj"
    " n_special predict_special_tokens num_labels problem_type finetuning_task prefix is_decoder"
    " torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward tie_encoder_decoder"
    " attn_implementation _attn_implementation _commit_hash cross_attention_hidden_size"
    " min_length max_new_tokens early_stopping num_beams num_beam_groups diversity_penalty"
    " typical_p repetition_penalty length_penalty no_repeat_ngram_size"
    " encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores"
    " return_dict_in_generate forced_bos_token_id forced_eos_token_id decoder_start_token_id"
    " remove_invalid_values suppress_tokens begin_suppress_tokens cache_implementation ";

// transformers acts on these in any model, and on no other field that its class does not name.
constexpr const char* kGeneralFields =
    " quantization_config compression_config pruned_heads per_layer_config attention_chunk_size"
    " transformers_weights is_encoder_decoder add_cross_attention use_bidirectional_attention ";

bool is_among(const std::string& field, std::string_view fields) {
  return fields.find(" " + field + " ") != std::string_view::npos;
}

bool is_off(const JsonView& value) {
  return !value || value.boolean() == false || (value.is_object() && value.members().empty());
}

// An object's members, of which each must be asked for before finish().
class Fields {
 public:
  Fields(JsonView object, std::string name) : object_(std::move(object)), name_(std::move(name)) {
    if (!object_.is_object()) fail_input("{} should be a JSON object", name_);
  }

  JsonView take(const std::string& field) {
    taken_.insert(field);
    return object_[field];
  }

  Fields nested(const std::string& field) { return {take(field), name_ + ": " + field}; }

  int64_t whole(const std::string& field, std::optional<int64_t> usual = std::nullopt) {
    const int64_t value = get(field, &JsonView::integer, usual, "a whole number");
    if (value < 1 || value > (1 << 30)) refuse(field, "it should be between 1 and 2**30");
    return value;
  }
  double real(const std::string& field, std::optional<double> usual = std::nullopt) {
    return get(field, &JsonView::number, usual, "a number");
  }
  bool flag(const std::string& field, bool usual) {
    return get(field, &JsonView::boolean, std::optional(usual), "true or false");
  }
  std::string text(const std::string& field, std::optional<std::string> usual = std::nullopt) {
    return get(field, &JsonView::text, std::move(usual), "a string");
  }

  // The first is the default.
  std::string choice(const std::string& field, const std::vector<std::string_view>& supported) {
    std::string value = text(field, std::string(supported.front()));
    if (std::ranges::count(supported, value) > 0) return value;
    refuse(field, fmt::format("it is \"{:.40}\", and stoker has {}", value, listed(supported)));
  }

  void require(const std::string& field, bool supported) {
    if (flag(field, supported) != supported) {
      refuse(field, fmt::format("stoker computes only models in which it is {}", supported));
    }
  }

  [[noreturn]] void refuse(const std::string& field, const std::string& reason) const {
    fail_input("{}: \"{:.60}\" is not supported: {}", name_, field, reason);
  }

  std::vector<std::string> untaken() const {
    std::vector<std::string> fields;
    for (const auto& [field, value] : object_.members()) {
      if (taken_.contains(field) || !object_[field] || is_among(field, kDescriptiveFields))
        continue;
      fields.push_back(field);
    }
    return fields;
  }

  void finish() const {
    for (const std::string& field : untaken()) {
      refuse(field, "stoker does not know it; if it changes no logit, delete it from a copy");
    }
  }

 private:
  template <typename T>
  T get(const std::string& field, std::optional<T> (JsonView::*as)() const, std::optional<T> usual,
        const char* kind) {
    const JsonView value = take(field);
    const std::optional<T> result = value ? (value.*as)() : usual;
    if (!result) fail_input("{}: \"{}\" should be {}", name_, field, kind);
    return *result;
  }

  JsonView object_;
  std::string name_;
  std::set<std::string> taken_;
};

ModelConfig read_gpt2(Fields& fields) {
  ModelConfig model = gpt2_config(fields.whole("n_layer", 12), fields.whole("n_embd", 768),
                                  fields.whole("n_head", 12), fields.whole("vocab_size", 50257),
                                  fields.whole("n_positions", 1024));
  if (model.head_size == 0) fields.refuse("n_head", "it must divide n_embd");
  model.hidden = fields.whole("n_inner", model.hidden);
  model.norm_epsilon = fields.real("layer_norm_epsilon", 1e-5);
  model.tied_head = fields.flag("tie_word_embeddings", true);
  const std::string activation = fields.choice(
      "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "gelu_python"});
  if (activation == "gelu" || activation == "gelu_python") model.mlp = ActivationKind::gelu_exact;
  fields.require("scale_attn_weights", true);
  fields.require("scale_attn_by_inverse_layer_idx", false);
  fields.require("add_cross_attention", false);
  return model;
}

void require_whole_rotation(Fields& fields) {
  if (fields.real("partial_rotary_factor", 1) == 1) return;
  fields.refuse("partial_rotary_factor", "stoker rotates whole heads");
}

void read_rotary(Fields fields, ModelConfig& model) {
  require_whole_rotation(fields);
  const std::vector<std::string_view> kinds = {"default", "linear", "llama3"};
  const std::string old_kind = fields.choice("type", kinds);
  const std::string kind = fields.take("rope_type") ? fields.choice("rope_type", kinds) : old_kind;
  model.rotary_base = fields.real("rope_theta", model.rotary_base);
  if (kind != "default") {
    model.rotary_scaling = RotaryScaling::linear;
    model.rotary_factor = fields.real("factor");
  }
  if (kind == "llama3") {
    model.rotary_scaling = RotaryScaling::llama3;
    model.rotary_low_frequency_factor = fields.real("low_freq_factor");
    model.rotary_high_frequency_factor = fields.real("high_freq_factor");
    model.rotary_original_context = fields.whole("original_max_position_embeddings");
  }
  fields.finish();
}

// A letter of model.window_pattern for each entry of layer_types.
std::string listed_windows(Fields& fields) {
  std::string pattern;
  for (const JsonView& layer : fields.take("layer_types").elements()) {
    if (layer.text() != "full_attention" && layer.text() != "sliding_attention") {
      fields.refuse("layer_types", "stoker has only full and sliding attention");
    }
    pattern += layer.text() == "sliding_attention" ? 'S' : 'L';
  }
  return pattern;
}

// Of these families, stoker takes only models in which no window hides a key.
void read_windows(Fields& fields, const std::string& type, const ModelConfig& model) {
  bool windowed = true;
  const bool is_qwen = type.starts_with("qwen");
  if (is_qwen) {
    fields.require("use_mrope", false);
    const int64_t first_windowed = fields.take("max_window_layers").integer().value_or(28);
    windowed = fields.flag("use_sliding_window", false) &&
               (fields.take("layer_types") || first_windowed < model.layers);
  }
  const bool any_sliding = listed_windows(fields).find('S') != std::string::npos ||
                           !fields.take("layer_types") || !is_qwen;
  if (!fields.take("sliding_window") || !windowed || !any_sliding) return;
  if (const int64_t window = fields.whole("sliding_window"); window < model.context) {
    fields.refuse("sliding_window",
                  fmt::format("it is shorter than the context; in a copy of the folder, set "
                              "max_position_embeddings to {}",
                              window));
  }
}

ModelConfig read_llama(Fields& fields, const std::string& type) {
  const bool is_qwen3 = type == "qwen3";
  if (is_qwen3) fields.require("attention_bias", false);
  ModelConfig model{.layers = fields.whole("num_hidden_layers"),
                    .width = fields.whole("hidden_size"),
                    .heads = fields.whole("num_attention_heads"),
                    .hidden = fields.whole("intermediate_size"),
                    .vocab = fields.whole("vocab_size"),
                    .context = fields.whole("max_position_embeddings", is_qwen3 ? 32768 : 2048),
                    .norm_epsilon = fields.real("rms_norm_eps", 1e-6),
                    .bias = fields.flag("attention_bias", false) && type == "llama",
                    .qkv_bias = type == "qwen2",
                    .tied_head = fields.flag("tie_word_embeddings", false),
                    .rotary_base = fields.real("rope_theta", 10000)};
  model.kv_heads = fields.whole("num_key_value_heads", model.heads);
  model.head_size = fields.whole("head_dim", is_qwen3 ? 128 : model.width / model.heads);
  model.qk_norm = model.qk_gain = is_qwen3;
  if (fields.flag("mlp_bias", false) != model.bias && type == "llama") {
    fields.refuse("mlp_bias", "stoker has biases in both attention and the MLP, or in neither");
  }
  fields.choice("hidden_act", {"silu", "swish"});
  fields.require("rope_interleaved", false);
  require_whole_rotation(fields);
  for (const char* field : {"rope_parameters", "rope_scaling"}) {
    if (fields.take(field)) read_rotary(fields.nested(field), model);
  }
  read_windows(fields, type, model);
  return model;
}

void read_gemma_windows(Fields& fields, ModelConfig& model) {
  model.window = fields.whole("sliding_window", 4096) - 1;  // theirs counts the query's own key
  model.full_last_layer = false;
  fields.take("_sliding_window_pattern");
  const int64_t period = fields.whole("sliding_window_pattern", 6);
  if (fields.take("layer_types")) {
    model.window_pattern = listed_windows(fields);
    if (std::ssize(model.window_pattern) == model.layers) return;
    fields.refuse("layer_types", "it needs an entry for each of num_hidden_layers");
  }
  if (period > 1024) fields.refuse("sliding_window_pattern", "it should be at most 1024");
  model.window_pattern = std::string(period - 1, 'S') + "L";
}

// Version 4 of transformers writes the flat fields, and version 5 an object for each kind of layer.
void read_gemma_rotary(Fields& fields, ModelConfig& model) {
  require_whole_rotation(fields);
  model.rotary_base = fields.real("rope_theta", 1e6);
  ModelConfig windowed{.rotary_base = fields.real("rope_local_base_freq", 1e4)};
  if (fields.take("rope_parameters")) {
    Fields kinds = fields.nested("rope_parameters");
    if (kinds.take("full_attention")) read_rotary(kinds.nested("full_attention"), model);
    if (kinds.take("sliding_attention")) read_rotary(kinds.nested("sliding_attention"), windowed);
    if (windowed.rotary_scaling != RotaryScaling::none) {
      kinds.refuse("sliding_attention", "stoker scales the positions of full layers alone");
    }
    kinds.finish();
  }
  if (fields.take("rope_scaling")) read_rotary(fields.nested("rope_scaling"), model);
  if (!(windowed.rotary_base > 0)) fields.refuse("rope_local_base_freq", "it should be above 0");
  model.window_rotary_base = windowed.rotary_base;
}

ModelConfig read_gemma(Fields& fields) {
  ModelConfig model{.layers = fields.whole("num_hidden_layers", 26),
                    .width = fields.whole("hidden_size", 2304),
                    .heads = fields.whole("num_attention_heads", 8),
                    .kv_heads = fields.whole("num_key_value_heads", 4),
                    .head_size = fields.whole("head_dim", 256),
                    .hidden = fields.whole("intermediate_size", 9216),
                    .vocab = fields.whole("vocab_size", 262208),
                    .context = fields.whole("max_position_embeddings", 131072),
                    .norm = NormKind::rms_plus_one,
                    .norm_epsilon = fields.real("rms_norm_eps", 1e-6),
                    .mlp = ActivationKind::geglu,
                    .tied_head = fields.flag("tie_word_embeddings", true),
                    .logit_cap = fields.real("final_logit_softcapping", 0)};
  model.qk_norm = model.qk_gain = model.branch_norm = model.scaled_embed = true;
  if (const int64_t size = fields.whole("query_pre_attn_scalar", 256); size != model.head_size) {
    model.attention_scale = 1 / std::sqrt(static_cast<double>(size));
  }
  fields.choice("hidden_activation", {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"});
  fields.require("attention_bias", false);
  if (fields.take("attn_logit_softcapping")) {
    fields.refuse("attn_logit_softcapping", "stoker puts no cap on attention's scores");
  }
  read_gemma_windows(fields, model);
  read_gemma_rotary(fields, model);
  return model;
}

ModelConfig read_ours(Fields& fields, const std::string& name) {
  if (fields.whole("stoker_format") != 1) fields.refuse("stoker_format", "upgrade stoker");
  for (const char* copy : {"auto_map", "vocab_size", "hidden_size", "num_hidden_layers",
                           "max_position_embeddings", "tie_word_embeddings"}) {
    fields.take(copy);
  }
  const JsonView options = fields.take("stoker");
  if (!options.is_object()) fields.refuse("stoker", "it should be an object of model.* settings");
  std::vector<Settings::Entry> entries;
  for (const auto& [key, value] : options.members()) {
    std::string text = value.text().value_or("");
    if (value.boolean()) text = fmt::format("{}", *value.boolean());
    if (value.number()) text = fmt::format("{}", *value.number());
    entries.emplace_back("model." + key, text);
  }
  try {
    Settings settings;
    settings.add(entries);
    return settings.resolve().model;
  } catch (const InputError& error) {
    fail_input("{}: {}", name, error.what());
  }
}

}  // namespace

Architecture parse_config(std::string_view text, const std::string& name) {
  Fields fields(JsonView::parse(text, name), name);
  fields.text("model_type");
  const std::string type = fields.choice(
      "model_type", {"gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text", "stoker"});
  Architecture found;
  if (type == "gpt2") {
    found = {Layout::gpt2, read_gpt2(fields)};
  } else if (type == "gemma3_text") {
    found = {Layout::gemma, read_gemma(fields)};
  } else if (type == "stoker") {
    found = {Layout::stoker, read_ours(fields, name)};
  } else {
    found = {Layout::llama, read_llama(fields, type)};
  }
  for (const char* field : {"attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (fields.real(field, 0) > 0) found.dropout_field = field;
  }
  fields.require("is_causal", true);
  if (type == "stoker") fields.finish();
  for (const std::string& field : fields.untaken()) {
    if (field == "auto_map") {
      fields.refuse(field,
                    "stoker runs no downloaded code; if transformers loads the model "
                    "without trust_remote_code, delete the field from a copy");
    } else if (!is_among(field, kGeneralFields)) {
      found.unknown_fields.push_back(field);
    } else if (!is_off(fields.take(field))) {
      fields.refuse(field, "stoker computes only models without it");
    }
  }
  try {
    validate(found.model);
  } catch (const InputError& error) {
    fail_input("{}: {}", name, error.what());
  }
  return found;
}

}  // namespace stoker::huggingface
