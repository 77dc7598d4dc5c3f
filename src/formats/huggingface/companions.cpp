#include "formats/huggingface/companions.h"

#include "core/json.h"
#include "data/tokenizer/published.h"
#include "formats/foreign_tensors.h"
#include "formats/huggingface/folder.h"

namespace stoker::huggingface {
namespace {

using Files = std::map<std::string, std::string>;

constexpr const char* kTokenizationSource = R"(from transformers import PreTrainedTokenizerFast


class StokerTokenizer(PreTrainedTokenizerFast):
    """Takes tokenizer.json as it is."""
)";

Json object_in(const Files& files, const char* name) {
  return files.contains(name) ? parse_json(files.at(name), name) : Json::object();
}

std::string as_file(const Json& json) { return json.dump(2) + "\n"; }

// The published config.json, if with the present tables it still describes the model.
std::optional<Json> kept_config(const ModelConfig& model, const PublishedFiles& published) {
  if (!published.with_weights || !published.files.contains(kModelConfigName)) return std::nullopt;
  Json config = object_in(published.files, kModelConfigName);
  config["vocab_size"] = model.vocab;
  config["tie_word_embeddings"] = model.tied_head;
  config["torch_dtype"] = "float32";
  if (config.contains("dtype")) config["dtype"] = "float32";
  const Architecture read_back = parse_config(config.dump(), kModelConfigName);
  if (read_back.layout == Layout::stoker || !same_function(read_back.model, model)) {
    return std::nullopt;
  }
  if (read_back.layout == Layout::gpt2) config["n_ctx"] = model.context;  // for llama.cpp
  // It may have been saved from a class with another head, or with none.
  const Json classes = {{"gpt2", "GPT2LMHeadModel"},       {"llama", "LlamaForCausalLM"},
                        {"mistral", "MistralForCausalLM"}, {"qwen2", "Qwen2ForCausalLM"},
                        {"qwen3", "Qwen3ForCausalLM"},     {"gemma3_text", "Gemma3ForCausalLM"}};
  config["architectures"] = Json::array({classes.at(config["model_type"].get<std::string>())});
  return config;
}

void add_token_ids(const Tokenizer& tokenizer, int64_t vocab, Json& config) {
  if (tokenizer.published().with_weights) {
    const Json original = object_in(tokenizer.published().files, kModelConfigName);
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (original.contains(key)) config[key] = original[key];
    }
  } else if (tokenizer.bos() < vocab) {
    config["bos_token_id"] = tokenizer.bos();
    config["eos_token_id"] = tokenizer.end().value_or(tokenizer.bos());
  }
}

std::string with_bos_template(const Tokenizer& tokenizer) {
  const std::string bos(tokenizer.token(tokenizer.bos()));
  const auto piece = [](const char* kind, const std::string& id) {
    return Json{{kind, {{"id", id}, {"type_id", 0}}}};
  };
  const Json start = piece("SpecialToken", bos);
  Json json = parse_json(tokenizer.json(), "the tokenizer");
  json["post_processor"] = {
      {"type", "TemplateProcessing"},
      {"single", {start, piece("Sequence", "A")}},
      {"pair", {start, piece("Sequence", "A"), start, piece("Sequence", "B")}},
      {"special_tokens",
       {{bos,
         {{"id", bos}, {"ids", Json::array({tokenizer.bos()})}, {"tokens", Json::array({bos})}}}}}};
  return json.dump();
}

// For a tokenizer that was not published with this kind of model, whose class would not suit it.
Json plain_settings(const StoredModel& model, bool gains_bos) {
  const Tokenizer& tokenizer = *model.tokenizer;
  const PublishedFiles& published = tokenizer.published();
  Json settings = {{"model_input_names", Json::array({"input_ids", "attention_mask"})},
                   {"clean_up_tokenization_spaces", false}};
  settings.update(object_in(published.files, kTokenizerConfigName));
  for (const char* key : {"bos_token", "pad_token", "unk_token"}) {
    if (const auto spelling = published.tokenizer_setting(key)) settings[key] = *spelling;
  }
  if (gains_bos || settings["bos_token"].is_null()) {
    settings["bos_token"] = tokenizer.token(tokenizer.bos());
  }
  if (gains_bos) settings.erase("add_bos_token");
  settings["eos_token"] = tokenizer.token(tokenizer.end().value_or(tokenizer.bos()));
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  settings["model_max_length"] = model.shape().context;
  return settings;
}

// Where the settings list the added tokens, transformers looks for no others in tokenizer.json.
void list_added_tokens(const Tokenizer& tokenizer, Json& settings) {
  const auto listed = settings.find("added_tokens_decoder");
  if (listed == settings.end() || !listed->is_object()) return;
  Json description = parse_json(tokenizer.json(), "the tokenizer");
  for (Json& token : description["added_tokens"]) {
    Json& entry = (*listed)[token["id"].dump()];
    token.erase("id");
    if (!entry.is_object() || entry["content"] != token["content"]) entry = token;
  }
}

// AutoTokenizer gives a Qwen2 model Qwen's own way of splitting text, whichever class the settings
// name, unless they have an auto_map. The class there is loaded only under trust_remote_code.
void keep_class_under_qwen2(Json& settings, Files& files) {
  const Json name = settings.value("tokenizer_class", Json());
  if (!name.is_string() || !is_plain_tokenizer_class(name.get<std::string>())) return;
  settings["auto_map"]["AutoTokenizer"] =
      Json::array({nullptr, "tokenization_stoker.StokerTokenizer"});
  files[kTokenizationName] = kTokenizationSource;
}

void add_tokenizer(const StoredModel& model, const Json& model_type, bool add_bos, Files& files) {
  const Tokenizer& tokenizer = *model.tokenizer;
  const PublishedFiles& published = tokenizer.published();
  const bool gains_bos = add_bos && !tokenizer.adds_bos() && tokenizer.bos() < model.shape().vocab;
  files.insert(published.files.begin(), published.files.end());
  files["tokenizer.json"] = gains_bos ? with_bos_template(tokenizer) : tokenizer.json();
  if (!published.with_weights) files.erase(kGenerationConfigName);

  const Json original = object_in(published.files, kTokenizerConfigName);
  Json settings = original;
  if (!published.with_weights ||
      object_in(published.files, kModelConfigName)["model_type"] != model_type) {
    settings = plain_settings(model, gains_bos);
    files.erase(kSpecialTokensName);
  }
  settings.erase("auto_map");  // the code that it names is not kept
  list_added_tokens(tokenizer, settings);
  if (model_type == "qwen2") keep_class_under_qwen2(settings, files);
  if (settings != original) files[kTokenizerConfigName] = as_file(settings);
}

}  // namespace

Files companions_of(const StoredModel& model, const WrittenConfig& config, bool add_bos) {
  Files files;
  Json fields = parse_json(config.fields.line(), kModelConfigName);
  // transformers refuses 30 where it wants 30.0.
  for (const char* key : {"final_logit_softcapping", "rms_norm_eps", "layer_norm_epsilon"}) {
    if (fields.contains(key)) fields[key] = fields[key].get<double>();
  }
  if (model.tokenizer) {
    add_token_ids(*model.tokenizer, model.shape().vocab, fields);
    if (config.layout != Layout::stoker) {
      fields = kept_config(model.shape(), model.tokenizer->published()).value_or(fields);
    }
    add_tokenizer(model, fields["model_type"], add_bos, files);
  }
  files[kModelConfigName] = as_file(fields);
  if (config.layout == Layout::stoker) files[kModelingName] = modeling_source();
  return files;
}

}  // namespace stoker::huggingface
