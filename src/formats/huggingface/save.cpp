#include <set>
#include <sstream>

#include "core/error.h"
#include "core/log.h"
#include "data/tokenizer/published.h"
#include "formats/huggingface/companions.h"
#include "formats/huggingface/folder.h"
#include "formats/huggingface/tensors.h"

namespace stoker::huggingface {
namespace {

using Files = std::map<std::string, std::string>;

// They mark the weights, since transformers would carry a mark in config.json over to a tuned
// model.
constexpr const char* kExportKey = "stoker.export";
constexpr const char* kFilesKey = "stoker.export_files";  // a name a line
constexpr const char* kFilesOfAnUnlistedExport =
    "config.json\ntokenizer.json\ntokenizer_config.json\nmodeling_stoker.py\n";

Metadata metadata_in(const std::string& folder) {
  const std::string path = join_path(folder, "model.safetensors");
  try {
    return parse_safetensors(MappedFile(path).bytes(), path).metadata;
  } catch (const InputError&) {
    return {};
  }
}

// What an earlier export wrote beside its weights.
std::set<std::string> earlier_files(const std::string& folder) {
  Metadata metadata = metadata_in(folder);
  if (!metadata.contains(kExportKey)) return {};
  std::istringstream lines(metadata.try_emplace(kFilesKey, kFilesOfAnUnlistedExport).first->second);
  std::set<std::string> names;
  for (std::string name; std::getline(lines, name);) {
    if (PublishedFiles::is_known_name(name) || name == "tokenizer.json" || name == kModelingName ||
        name == kTokenizationName) {
      names.insert(name);
    }
  }
  return names;
}

// Only an earlier export may be replaced, and none of what its owner has added to it.
void check_destination(const Files& files, const std::set<std::string>& earlier,
                       const std::string& folder) {
  const auto holds = [&](const std::string& name) { return path_exists(join_path(folder, name)); };
  const bool occupied = holds("model.safetensors") || holds("config.json") ||
                        holds("tokenizer.json") || holds("tokenizer_config.json");
  if ((occupied && earlier.empty()) || holds("config.toml") ||
      holds("model.safetensors.index.json") ||
      (!files.contains("tokenizer.json") && holds("tokenizer.json"))) {
    fail_input("{} holds a run, data or another model, which this would spoil; pick another --out",
               folder);
  }
  for (const auto& [name, text] : files) {
    const std::string path = join_path(folder, name);
    if (!holds(name) || earlier.contains(name) || MappedFile(path).bytes() == text) continue;
    fail_input(
        "{} was not written by an export, and this would replace it; move it or pick "
        "another --out",
        path);
  }
}

void save_weights(const StoredModel& model, Layout layout, const Files& files,
                  const std::string& folder) {
  const std::vector<ForeignTensor> tensors = tensors_of(layout, model.shape());
  std::vector<TensorShape> shapes;
  for (const ForeignTensor& tensor : tensors) shapes.push_back({tensor.name, tensor.shape()});
  std::vector<float> values;
  const auto source = [&](size_t index) -> std::span<const float> {
    return values = tensors[index].gather(model);
  };
  std::string names;
  for (const auto& [name, text] : files) names.append(name).append("\n");
  write_safetensors(join_path(folder, "model.safetensors"), shapes, source,
                    {{"format", "pt"}, {kExportKey, "1"}, {kFilesKey, names}});
}

}  // namespace

bool is_export(const std::string& folder) { return metadata_in(folder).contains(kExportKey); }

void save(const StoredModel& model, const std::string& folder, bool add_bos) {
  const WrittenConfig config = write_config(model.shape());
  const Files files = companions_of(model, config, add_bos);
  make_folder(folder);
  const std::set<std::string> earlier = earlier_files(folder);
  check_destination(files, earlier, folder);

  save_weights(model, config.layout, files, folder);
  for (const std::string& name : earlier) {
    if (!files.contains(name)) remove_file(join_path(folder, name));
  }
  for (const auto& [name, text] : files) {
    const std::string path = join_path(folder, name);
    make_folder(parent_folder(path));
    write_file(path, text);
  }
  if (config.layout == Layout::stoker) {
    note("transformers has no class for this model; load it with trust_remote_code=True");
  }
}

}  // namespace stoker::huggingface
