#include "formats/stored_model.h"

#include <memory>
#include <set>

#include "config/settings.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/run_files.h"
#include "data/hub.h"
#include "data/tokenizer/published.h"
#include "formats/huggingface/folder.h"
#include "formats/llmc/header.h"
#include "formats/llmc/model_file.h"
#include "formats/nanochat.h"
#include "formats/own_model.h"
#include "formats/provenance.h"
#include "model/model_hash.h"
#include "model/weights.h"

namespace stoker {
namespace {

constexpr const char* kVersionKey = "stoker.version";
constexpr const char* kConfigKey = "stoker.model";
constexpr const char* kTokenizerKey = "stoker.tokenizer";
constexpr const char* kPublishedKey = "stoker.published";
constexpr const char* kVersion = "1";
// A reader of version 1 would take a program's own model for the Decoder.
constexpr const char* kOwnModelVersion = "2";

void read_metadata(Metadata& metadata, StoredModel& model) {
  if (metadata[kVersionKey] != kVersion && metadata[kVersionKey] != kOwnModelVersion) {
    fail_input("{} is in version {:.20} of the model format, and this stoker reads {}; upgrade it",
               model.source, metadata[kVersionKey], kOwnModelVersion);
  }
  model.config = config_from_toml(metadata[kConfigKey], model.source).model;
  if (metadata.contains(kTokenizerKey)) {
    model.tokenizer = Tokenizer::from_json(std::move(metadata[kTokenizerKey]), model.source);
  }
  if (model.tokenizer && metadata.contains(kPublishedKey)) {
    model.tokenizer =
        model.tokenizer->with(PublishedFiles::from_json(metadata[kPublishedKey], model.source));
    model.prompts_need_bos = model.tokenizer->prompts_need_bos();
  }
}

void warn_if_code_changed(const Metadata& metadata, const StoredModel& model) {
  const std::string trained = Provenance::from(metadata).value_or(Provenance{}).model_hash;
  if (trained.empty() || trained == model_hash(model.shape())) return;
  note(
      "warning: {} was trained by a build whose model code differs from this one's, so its "
      "weights may not mean here what they meant there",
      model.source);
}

// A file that another program wrote may have its config and tokenizer beside it.
void read_neighbours(StoredModel& model) {
  const RunFiles beside{parent_folder(model.source)};
  if (is_regular_file(beside.config())) {
    model.config =
        config_from_toml(read_text_file(beside.config(), kMostConfigBytes), beside.config()).model;
  }
  if (is_regular_file(beside.tokenizer())) model.tokenizer = Tokenizer::load(beside.tokenizer());
}

void drop_training_state(StoredModel& model) {
  const Weights weights = declare_weights(model.shape(), DType::f32);
  std::set<std::string> names;
  for (const Parameter& parameter : weights.parameters.list()) names.insert(parameter.name);
  std::erase_if(model.tensors, [&](const auto& entry) { return !names.contains(entry.first); });
}

StoredModel load_safetensors(const std::string& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  SafetensorsIndex index = parse_safetensors(file->bytes(), path);
  require_undamaged(file->bytes(), path);
  const bool ours = index.metadata.contains(kVersionKey);
  const bool sealed = index.tensors.contains("checksum") && ours;
  if (sealed && !seal_is_intact(file->bytes())) {
    fail_input("{} is damaged: its checksum does not match", path);
  }

  StoredModel model{.source = path};
  for (const auto& [name, stored] : index.tensors) {
    model.tensors[name] = {stored.shape, [file, tensor = stored, label = path + ": " + name] {
                             return to_floats(tensor, label);
                           }};
  }
  if (ours) {
    read_metadata(index.metadata, model);
    if (read_own_model(index.metadata, model)) return model;
    warn_if_code_changed(index.metadata, model);
  } else {
    read_neighbours(model);
  }
  if (sealed) drop_training_state(model);
  return model;
}

StoredModel load_run(const RunFiles& run) {
  // A finished run that is given more steps keeps its model until it finishes again.
  const bool has_model = path_exists(run.model());
  const std::optional<Provenance> finished = Provenance::of_file(run.model());
  if (has_model && !finished) return load_safetensors(run.model());
  for (const std::string& checkpoint : run.checkpoints(finished ? finished->step : -1)) {
    try {
      StoredModel model = load_safetensors(checkpoint);
      note("{} has not finished; using {}", run.folder, checkpoint);
      return model;
    } catch (const InputError& error) {
      note("warning: {}", error.what());
    }
  }
  if (has_model) return load_safetensors(run.model());
  fail_input("{} holds no model.safetensors and no checkpoint; give a run folder or a model file",
             run.folder);
}

}  // namespace

const ModelConfig& StoredModel::shape() const {
  if (!config) {
    fail_input("{} does not say which model it holds; put a config.toml beside it", source);
  }
  require_code(*this);
  return *config;
}

std::vector<float> StoredModel::read(const Parameter& parameter) const {
  const auto found = tensors.find(parameter.name);
  if (found == tensors.end()) {
    fail_input("{} has no tensor '{}'; make the model.* settings those that it was trained with",
               source, parameter.name);
  }
  if (found->second.shape != parameter.shape) {
    fail_input(
        "{}: '{}' is {}, and this model needs {}; make the model.* settings those that it was "
        "trained with",
        source, parameter.name, shape_text(found->second.shape), shape_text(parameter.shape));
  }
  return found->second.read();
}

std::string StoredModel::weights_hash(const ModelConfig& shape) const {
  const Weights weights = declare_weights(shape, DType::f32);
  Checksum sum;
  for (const Parameter& parameter : weights.parameters.list()) {
    const std::vector<float> values = read(parameter);
    sum.add(values.data(), std::ssize(values) * size_of(DType::f32));
  }
  return to_hex(sum.value());
}

StoredModel load_model(const std::string& path) {
  const std::string local = local_or_downloaded(path, HubFiles::model);
  if (nanochat::is_checkpoint(local) && !RunFiles{local}.holds_run()) return nanochat::load(local);
  if (is_folder(local)) {
    const bool foreign =
        huggingface::is_model_folder(local) && !path_exists(RunFiles{local}.config());
    return foreign ? huggingface::load(local) : load_run({local});
  }
  if (llmc::has_magic(MappedFile(local).bytes(), llmc::kModelMagic)) return llmc::load_model(local);
  StoredModel model = load_safetensors(local);
  const std::string folder = parent_folder(local);
  const bool foreign = !model.config && file_name(local) == "model.safetensors" &&
                       huggingface::is_model_folder(folder);
  return foreign ? huggingface::load(folder) : model;
}

Metadata model_metadata(const ModelConfig& config, const std::optional<Tokenizer>& tokenizer) {
  Metadata metadata = own_model_metadata(config);
  metadata.emplace(kVersionKey, metadata.empty() ? kVersion : kOwnModelVersion);
  metadata[kConfigKey] = to_toml(config);
  if (tokenizer) metadata[kTokenizerKey] = tokenizer->json();
  if (tokenizer && !tokenizer->published().files.empty()) {
    metadata[kPublishedKey] = tokenizer->published().json();
  }
  return metadata;
}

bool is_saved_model(std::string_view file) {
  try {
    return parse_safetensors(file, "the file").metadata.contains(kVersionKey);
  } catch (const InputError&) {
    return false;
  }
}

void save_model(const std::string& path, const ModelConfig& config,
                const std::optional<Tokenizer>& tokenizer,
                const std::function<std::vector<float>(const Parameter&)>& read, Metadata more) {
  const Weights weights = declare_weights(config, DType::f32);
  const std::vector<Parameter>& parameters = weights.parameters.list();
  std::vector<TensorShape> shapes;
  for (const Parameter& parameter : parameters) shapes.push_back({parameter.name, parameter.shape});
  std::vector<float> values;
  const auto source = [&](size_t index) -> std::span<const float> {
    return values = read(parameters[index]);
  };
  more.merge(model_metadata(config, tokenizer));
  write_safetensors(path, shapes, source, more);
}

}  // namespace stoker
