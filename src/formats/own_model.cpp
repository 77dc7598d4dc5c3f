#include "formats/own_model.h"

#include "core/error.h"
#include "formats/stored_graph.h"
#include "model/builder.h"
#include "model/model_hash.h"

namespace stoker {
namespace {

constexpr const char* kHashKey = "stoker.own_model";
constexpr const char* kGraphKey = "stoker.graph";
constexpr const char* kParametersKey = "stoker.parameters";

[[noreturn]] void refuse(const std::string& source) {
  fail_input(
      "{} was trained with a program's own model code, which is missing here; use that program, "
      "and have it give its definition to load_model or set ModelConfig::definition",
      source);
}

// Whatever is made from the file's config fails too, and is never taken for the Decoder.
TracedModel missing_code(const ModelConfig& /*config*/) { refuse("the model to start from"); }

}  // namespace

StoredModel load_model(const std::string& path, ModelDefinition definition) {
  StoredModel model = load_model(path);
  const bool is_own = model.config && model.config->definition == missing_code;
  if (is_own && definition == nullptr) refuse(model.source);
  const std::string trained =
      is_own ? parse_safetensors(MappedFile(model.source).bytes(), model.source).metadata[kHashKey]
             : model_hash(model.shape());
  model.config.value().definition = definition;
  if (const std::string given = model_hash(model.shape()); given != trained) {
    fail_input(
        "{} holds another model than the definition given for it (its hash is {:.16}, not {}); "
        "give the code that it was trained with",
        model.source, trained, given);
  }
  return model;
}

Metadata own_model_metadata(const ModelConfig& config) {
  if (config.definition == nullptr) return {};
  std::string names = "\n";
  const TracedModel model = trace(config);
  for (const Parameter& parameter : model.parameters.list()) names += parameter.name + "\n";
  Metadata metadata{{kHashKey, model_hash(config)}, {kParametersKey, names}};
  if (config.captured) metadata[kGraphKey] = stored_graph(*config.captured);
  return metadata;
}

bool read_own_model(const Metadata& metadata, StoredModel& model) {
  if (!metadata.contains(kHashKey)) return false;
  ModelConfig& config = model.config.value();
  config.definition = missing_code;
  if (const auto graph = metadata.find(kGraphKey); graph != metadata.end()) {
    config.captured =
        std::make_shared<CapturedModel>(read_stored_graph(graph->second, model.source));
    config.definition = captured_definition;
  }
  if (const auto names = metadata.find(kParametersKey); names != metadata.end()) {
    std::erase_if(model.tensors, [&](const auto& entry) {
      return names->second.find("\n" + entry.first + "\n") == std::string::npos;
    });
  }
  return true;
}

void require_code(const StoredModel& model) {
  if (model.config && model.config->definition == missing_code) refuse(model.source);
}

}  // namespace stoker
