#pragma once

#include "formats/stored_model.h"

// Files of a model that a program defined itself, through ModelConfig::definition. They hold its
// weights and not its code, so they mean nothing until that program supplies the code again. A
// captured model is the exception: its files hold its IR.
namespace stoker {

// Throws InputError unless `definition` computes what the file's model computed.
StoredModel load_model(const std::string& path, ModelDefinition definition);

// What a file says of such a model; nothing for one that the Decoder computes as it is.
Metadata own_model_metadata(const ModelConfig& config);

// If the file holds such a model, keeps only its parameters, and marks its code as missing.
bool read_own_model(const Metadata& metadata, StoredModel& model);

// Throws InputError if it is so marked.
void require_code(const StoredModel& model);

}  // namespace stoker
