#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer.h"
#include "formats/safetensors.h"
#include "model/model_config.h"
#include "model/parameters.h"

namespace stoker {

// A model in a file of any format, under our names and layouts. Tensors are read on demand.
struct StoredModel {
  struct Entry {
    std::vector<int64_t> shape;
    std::function<std::vector<float>()> read;
  };

  std::string source;                 // names it in messages
  std::optional<ModelConfig> config;  // absent for a file of bare tensors
  std::optional<Tokenizer> tokenizer;
  std::map<std::string, Entry> tensors;
  bool prompts_need_bos = true;  // false when its own tokenizer adds none
  std::string training_caveat;   // how training here differs from what its files ask for

  // Both throw InputError: when the config is absent; when the tensor is, or has another shape.
  const ModelConfig& shape() const;
  std::vector<float> read(const Parameter& parameter) const;

  // Of the weights that a model of that shape takes from it, whatever the file's format.
  std::string weights_hash(const ModelConfig& shape) const;
};

// The MODEL of every command: a run folder, a checkpoint, a safetensors file, a Hugging Face folder
// or hub id, or a model of llm.c's or nanochat's. A run gives its model, or a newer checkpoint.
StoredModel load_model(const std::string& path);

// What makes a safetensors file a model that load_model needs nothing else for.
Metadata model_metadata(const ModelConfig& config, const std::optional<Tokenizer>& tokenizer);

// Whether the file is whole and in our own format, of any version.
bool is_saved_model(std::string_view file);

// Writes our own format.
void save_model(const std::string& path, const ModelConfig& config,
                const std::optional<Tokenizer>& tokenizer,
                const std::function<std::vector<float>(const Parameter&)>& read,
                Metadata more = {});

}  // namespace stoker
