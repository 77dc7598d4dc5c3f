#pragma once

#include "formats/json_view.h"
#include "model/captured.h"

// A captured model as JSON, which model files and checkpoints hold in their metadata.
namespace stoker {

std::string stored_graph(const CapturedModel& model);

// Checks every node as if it were being built. Throws InputError that names `source`.
CapturedModel read_stored_graph(std::string_view text, const std::string& source);

}  // namespace stoker
