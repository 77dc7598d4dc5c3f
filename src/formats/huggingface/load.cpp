#include <memory>
#include <set>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "data/tokenizer/published.h"
#include "formats/huggingface/folder.h"
#include "formats/huggingface/tensors.h"

namespace stoker::huggingface {
namespace {

constexpr int64_t kMostIndexBytes = 16 * kMiB;

struct FoundTensor {
  std::shared_ptr<const MappedFile> file;
  StoredTensor stored;
};

// torch.compile, DDP, FSDP and recomputation each wrap a module, at any depth. Files saved from the
// model without its head lack the last two prefixes.
std::string bare_name(std::string_view stored) {
  std::string name = "." + std::string(stored);
  for (const std::string_view wrapper :
       {"._orig_mod.", ".module.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module."}) {
    for (size_t at = 0; (at = name.find(wrapper)) != std::string::npos;) {
      name.replace(at, wrapper.size(), ".");
    }
  }
  for (const std::string_view prefix : {".transformer.", ".model."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name.substr(1);
}

// Older files hold the causal mask and the rotary frequencies, which follow from the config.
bool is_derived(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".inv_freq");
}

std::vector<std::string> weight_files(const std::string& folder) {
  if (path_exists(join_path(folder, "model.safetensors"))) return {"model.safetensors"};
  const std::string index = join_path(folder, "model.safetensors.index.json");
  if (path_exists(index)) return parse_shard_index(read_file(index, kMostIndexBytes), index);
  fail_input(
      "{} has no model.safetensors; stoker reads no other kind of weights, so load the model in "
      "transformers and save_pretrained() it",
      folder);
}

std::map<std::string, FoundTensor> find_tensors(const std::string& folder) {
  std::map<std::string, FoundTensor> tensors;
  for (const std::string& name : weight_files(folder)) {
    const std::string path = join_path(folder, name);
    const auto file = std::make_shared<const MappedFile>(path);
    for (const auto& [tensor, stored] : parse_safetensors(file->bytes(), path).tensors) {
      if (!is_derived(bare_name(tensor))) tensors[bare_name(tensor)] = {file, stored};
    }
    require_undamaged(file->bytes(), path);
  }
  return tensors;
}

// As in transformers, a stored head that differs from the table outranks tie_word_embeddings.
void settle_head(Architecture& architecture, std::map<std::string, FoundTensor>& found) {
  if (!architecture.model.tied_head || !found.contains(kHeadName)) return;
  const std::string table = bare_name(tensors_of(architecture.layout, architecture.model)[0].name);
  if (found.contains(table) && found[table].stored.bytes != found[kHeadName].stored.bytes) {
    architecture.model.tied_head = false;
    return;
  }
  found[table] = found[kHeadName];
  found.erase(kHeadName);
}

// The export of a model that was trained here from the start behaves as its run does.
Tokenizer as_the_models(const Tokenizer& tokenizer, const std::string& folder) {
  PublishedFiles published = tokenizer.published();
  published.with_weights = !tokenizer.adds_bos() || tokenizer.end() ||
                           published.files.contains(kGenerationConfigName) || !is_export(folder);
  return tokenizer.with(std::move(published));
}

void load_tokenizer(const std::string& folder, StoredModel& model) {
  if (!Tokenizer::is_in_folder(folder)) return;
  try {
    model.tokenizer = as_the_models(Tokenizer::from_folder(folder), folder);
    model.prompts_need_bos = model.tokenizer->adds_bos();
  } catch (const InputError& error) {
    note("warning: {}. Without its tokenizer, the model works on token shards alone", error.what());
  }
}

}  // namespace

bool is_model_folder(const std::string& folder) {
  return is_regular_file(join_path(folder, "config.json"));
}

std::vector<std::string> parse_shard_index(std::string_view text, const std::string& name) {
  std::set<std::string> files;
  for (const auto& [tensor, entry] : JsonView::parse(text, name)["weight_map"].members()) {
    const std::string file = entry.text().value_or("");
    if (!file.ends_with(".safetensors") || file.find('/') != std::string::npos) {
      fail_input("{}: '{:.100}' should map to a .safetensors file in the same folder", name,
                 tensor);
    }
    files.insert(file);
  }
  if (files.empty()) fail_input("{} has no weight_map; download it again", name);
  return {files.begin(), files.end()};
}

StoredModel load(const std::string& folder) {
  const std::string config_path = join_path(folder, "config.json");
  Architecture architecture =
      parse_config(read_text_file(config_path, kMostConfigBytes), config_path);
  for (const std::string& field : architecture.unknown_fields) {
    note("warning: {} has the unknown field \"{:.60}\", which is ignored, as in transformers",
         config_path, field);
  }
  std::map<std::string, FoundTensor> found = find_tensors(folder);
  settle_head(architecture, found);

  StoredModel model{.source = folder, .config = architecture.model};
  for (const ForeignTensor& tensor : tensors_of(architecture.layout, architecture.model)) {
    const auto entry = found.extract(bare_name(tensor.name));
    if (!entry) fail_input("{} lacks '{}', which its config.json needs", folder, tensor.name);
    const std::string label = folder + ": " + tensor.name;
    if (entry.mapped().stored.shape != tensor.shape()) {
      fail_input("{} is {}, and config.json makes it {}", label,
                 shape_text(entry.mapped().stored.shape), shape_text(tensor.shape()));
    }
    tensor.scatter([held = entry.mapped(), label] { return to_floats(held.stored, label); }, model);
  }
  if (!found.empty()) {
    fail_input("{} holds '{:.100}', which the model of its config.json has no place for", folder,
               found.begin()->first);
  }
  if (!architecture.dropout_field.empty()) {
    model.training_caveat = fmt::format("its config sets {}, and stoker trains without dropout",
                                        architecture.dropout_field);
  }
  load_tokenizer(folder, model);
  return model;
}

}  // namespace stoker::huggingface
