#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace stoker {

using Metadata = std::map<std::string, std::string>;

// A tensor's bytes as they lie in a file, at any alignment.
struct StoredTensor {
  std::string dtype;  // as safetensors spells it: F32, BF16, F16, F64 and so on
  std::vector<int64_t> shape;
  std::string_view bytes;
};

struct SafetensorsIndex {
  static constexpr int64_t kMostHeaderBytes = 64 << 20;
  static constexpr size_t kMostDimensions = 8;

  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
};

// Checks the header against the file's real size; the result points into `file`. Throws
// InputError that starts with `name`.
SafetensorsIndex parse_safetensors(std::string_view file, const std::string& name);

// Converts from any floating-point type. `name` stands for the tensor in errors.
std::vector<float> to_floats(const StoredTensor& tensor, const std::string& name);

bool all_finite(std::span<const float> values);

std::string shape_text(const std::vector<int64_t>& shape);

struct TensorShape {
  std::string name;
  std::vector<int64_t> shape;
};

// Gives the values of the tensor at an index. They need to last only until the next call.
using TensorSource = std::function<std::span<const float>(size_t)>;

// Where a file keeps its XXH3.
enum class Seal : uint8_t {
  metadata,  // "stoker.checksum", first in the header, so that a model has no tensor but its own
  checksum,  // one more tensor of that name, last, over every byte before it
};

// Writes F32 tensors, one at a time, as AtomicFile does.
void write_safetensors(const std::string& path, const std::vector<TensorShape>& tensors,
                       const TensorSource& source, const Metadata& metadata,
                       Seal seal = Seal::metadata);

// For Seal::checksum.
bool seal_is_intact(std::string_view file);

// For Seal::metadata. A file that has none, or whose header another program has written anew,
// passes.
bool metadata_seal_is_intact(std::string_view file);

// Throws InputError unless that passes.
void require_undamaged(std::string_view file, const std::string& path);

}  // namespace stoker
