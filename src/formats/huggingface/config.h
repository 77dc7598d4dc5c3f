#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/json_view.h"
#include "model/model_config.h"

// The config.json of Hugging Face's transformers.
namespace stoker::huggingface {

inline constexpr int64_t kMostConfigBytes = 1 << 20;

// How the tensors are named. `stoker` is the layout of modeling_stoker.py.
enum class Layout : uint8_t { gpt2, llama, gemma, stoker };

struct Architecture {
  Layout layout = Layout::stoker;
  ModelConfig model;
  std::string dropout_field;                // one that asks for dropout in training, if any does
  std::vector<std::string> unknown_fields;  // which transformers ignores too
};

// Throws InputError, naming the field, for one that asks for another computation.
Architecture parse_config(std::string_view text, const std::string& name);

struct WrittenConfig {
  Layout layout;
  JsonObject fields;
};

// For one of transformers' own classes where that computes the same, else for modeling_stoker.py.
WrittenConfig write_config(const ModelConfig& model);

}  // namespace stoker::huggingface
