#include "formats/nanochat.h"

#include <unistd.h>

#include <algorithm>
#include <memory>

#include "config/settings.h"
#include "core/error.h"
#include "core/log.h"
#include "core/python.h"
#include "formats/foreign_tensors.h"
#include "formats/json_view.h"

namespace stoker::nanochat {
namespace {

constexpr const char* kExportedModel = "model_000000.pt";
constexpr const char* kExportedMeta = "meta_000000.json";

// Carries the tensors between this process and Python's.
class PassingFile {
 public:
  explicit PassingFile(const std::string& folder) : path_(join_path(folder, ".passing-XXXXXX")) {
    make_folder(folder);
    if (Descriptor(mkstemp(path_.data())).number() < 0) fail_run("cannot write in {}", folder);
  }
  PassingFile(const PassingFile&) = delete;
  PassingFile& operator=(const PassingFile&) = delete;
  ~PassingFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Oldest first.
std::vector<std::string> models_in(const std::string& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("model_") || !name.ends_with(".pt");
  });
  std::ranges::stable_sort(names, {}, &std::string::size);
  return names;
}

ModelConfig model_with(std::vector<std::string> settings) {
  settings.emplace_back("nanochat");
  return Settings::from_arguments(settings).resolve().model;
}

// nanochat keeps tokenizer/ beside base_checkpoints/, which has a folder for each model.
std::optional<Tokenizer> tokenizer_near(const std::string& folder) {
  const std::string shared = join_path(folder, "../../tokenizer");
  for (const std::string& place : {folder, shared}) {
    const std::string path = join_path(place, "tokenizer.json");
    if (is_regular_file(path)) return Tokenizer::load(path);
  }
  for (const std::string& place : {folder, shared}) {
    const std::string path = join_path(place, "tokenizer.pkl");
    if (!path_exists(path)) continue;
    note(
        "{} is not read, as loading a pickle can run code; docs/nanochat.md shows how to make a "
        "tokenizer.json of it",
        path);
  }
  return std::nullopt;
}

bool is_exported_meta(std::string_view text) {
  return text.find(R"("written_by": "stoker")") != std::string_view::npos;
}

void require_free_folder(const std::string& folder, const std::optional<Tokenizer>& tokenizer) {
  const std::string meta = join_path(folder, kExportedMeta);
  require_replaceable(meta, is_exported_meta, "what stoker exported", "--out");
  const bool exported = path_exists(meta);
  for (const std::string& name : models_in(folder)) {
    if (exported && name == kExportedModel) continue;
    fail_input("{} holds nanochat's {} already; pick another --out", folder, name);
  }
  const std::string theirs = join_path(folder, "tokenizer.json");
  if (path_exists(theirs) &&
      !(tokenizer && (exported || MappedFile(theirs).bytes() == tokenizer->json()))) {
    fail_input("{} holds another model's tokenizer.json; pick another --out", folder);
  }
}

}  // namespace

bool is_checkpoint(const std::string& path) {
  return is_folder(path) ? !models_in(path).empty() : path.ends_with(".pt") && path_exists(path);
}

StoredModel load(const std::string& path) {
  StoredModel model{.source = is_folder(path) ? join_path(path, models_in(path).back()) : path};
  if (!file_name(model.source).starts_with("model_")) {
    fail_input(
        "{} is not named as nanochat's models are; give a model_STEP.pt that has its "
        "meta_STEP.json beside it",
        path);
  }
  const PassingFile passing(cache_folder());
  const std::vector<std::string> settings =
      PythonHelper({"read-nanochat", model.source, passing.path()}, "reading " + model.source)
          .lines();
  try {
    model.config = model_with(settings);
  } catch (const InputError& error) {
    fail_input("the settings beside {} describe no model: {}", model.source, error.what());
  }
  const auto file = std::make_shared<const MappedFile>(passing.path());
  for (const auto& [name, stored] : parse_safetensors(file->bytes(), model.source).tensors) {
    model.tensors[name] = {stored.shape,
                           [file, tensor = stored, label = model.source + ": " + name] {
                             return to_floats(tensor, label);
                           }};
  }
  model.tokenizer = tokenizer_near(parent_folder(model.source));
  if (model.tokenizer && model.tokenizer->vocab_size() > model.config->vocab) {
    fail_input("{} has {} token ids, and the tokenizer.json near it has {}; put its own beside it",
               model.source, model.config->vocab, model.tokenizer->vocab_size());
  }
  return model;
}

std::string save(const StoredModel& model, const std::string& folder) {
  const ModelConfig& shape = model.shape();
  // All that nanochat's own config can say.
  JsonObject keys;
  std::vector<std::string> settings;
  const auto keep = [&](const char* key, const auto& value) {
    keys.add(key, value);
    settings.push_back(fmt::format("model.{}={}", key, value));
  };
  keep("layers", shape.layers);
  keep("width", shape.width);
  keep("heads", shape.heads);
  keep("kv_heads", shape.kv_heads);
  keep("vocab", shape.vocab);
  keep("context", shape.context);
  keep("window_pattern", shape.window_pattern);
  if (shape.family != Family::nanochat || shape.width != shape.heads * shape.head_size ||
      !same_function(shape, model_with(settings))) {
    fail_input(
        "nanochat's files hold only the nanochat preset's model, at any depth, width, heads, "
        "vocabulary, context and window pattern, and {} is another; use --to safetensors",
        model.source);
  }

  make_folder(folder);
  require_free_folder(folder, model.tokenizer);
  const PassingFile passing(folder);
  save_model(passing.path(), shape, std::nullopt,
             [&](const Parameter& parameter) { return model.read(parameter); });
  std::string path = join_path(folder, kExportedModel);
  PythonHelper({"write-nanochat", passing.path(), path, keys.line()}, "writing " + path).lines();
  if (model.tokenizer) write_file(join_path(folder, "tokenizer.json"), model.tokenizer->json());
  return path;
}

}  // namespace stoker::nanochat
