#pragma once

#include <optional>
#include <string>

#include "formats/stored_model.h"

namespace stoker {

// `format` is safetensors, hf or llmc. `dtype`, fp32 or bf16, is for llmc alone, where it is bf16
// by default if the file's name says so. `no_bos`, for hf alone, adds no BOS that the tokenizer
// lacks. Returns the path that was written.
std::string export_model(const StoredModel& model, const std::string& format,
                         const std::string& out, const std::optional<std::string>& dtype,
                         bool no_bos = false);

}  // namespace stoker
