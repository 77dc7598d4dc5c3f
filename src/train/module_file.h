#pragma once

#include "config/config.h"
#include "formats/stored_model.h"

namespace stoker {

// Has Python build and trace the model of module.file, for the rest of that config.
StoredModel capture_module_file(const Config& config);

// Makes the config train a model that was just captured, from the weights that it came with.
void use_captured(const StoredModel& captured, Config& config);

}  // namespace stoker
