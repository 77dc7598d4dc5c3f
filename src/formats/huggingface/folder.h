#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/stored_model.h"

// Model folders as Hugging Face's transformers reads and writes them.
namespace stoker::huggingface {

bool is_model_folder(const std::string& folder);

StoredModel load(const std::string& folder);

// Writes fp32 weights, and replaces no files but those of an earlier export. With `add_bos`, the
// tokenizer is made to put BOS before each text.
void save(const StoredModel& model, const std::string& folder, bool add_bos);

// Whether save() wrote the folder's weights.
bool is_export(const std::string& folder);

// The files that a model.safetensors.index.json names, which must lie beside it.
std::vector<std::string> parse_shard_index(std::string_view text, const std::string& name);

// The text of modeling_stoker.py.
std::string_view modeling_source();

}  // namespace stoker::huggingface
