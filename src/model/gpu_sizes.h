#pragma once

#include "model/model_config.h"

namespace stoker {

// Throws InputError, naming the key, for a size of the Decoder that a GPU cannot take.
void validate_for_gpu(const ModelConfig& model);

}  // namespace stoker
