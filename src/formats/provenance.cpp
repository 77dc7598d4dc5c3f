#include "formats/provenance.h"

#include <cstdlib>

#include "core/error.h"

namespace stoker {
namespace {

constexpr const char* kDataHashKey = "stoker.data_hash";
constexpr const char* kInitKey = "stoker.init";
constexpr const char* kInitHashKey = "stoker.init_hash";
constexpr const char* kStepKey = "stoker.step";
constexpr const char* kModelHashKey = "stoker.model_hash";
constexpr const char* kGroupingHashKey = "stoker.grouping_hash";
constexpr const char* kBranchStepKey = "stoker.branch_step";

}  // namespace

Metadata Provenance::metadata() const {
  Metadata metadata{{kDataHashKey, data_hash},   {kInitKey, init},
                    {kInitHashKey, init_hash},   {kStepKey, std::to_string(step)},
                    {kModelHashKey, model_hash}, {kBranchStepKey, std::to_string(branch_step)}};
  if (!grouping_hash.empty()) metadata[kGroupingHashKey] = grouping_hash;
  return metadata;
}

std::optional<Provenance> Provenance::from(const Metadata& metadata) {
  for (const char* key : {kDataHashKey, kInitKey, kInitHashKey, kStepKey}) {
    if (!metadata.contains(key)) return std::nullopt;
  }
  const auto text = [&](const char* key) { return metadata.contains(key) ? metadata.at(key) : ""; };
  const auto number = [&](const char* key) { return std::strtoll(text(key).c_str(), nullptr, 10); };
  return Provenance{text(kDataHashKey),    text(kInitKey),      text(kInitHashKey),
                    number(kStepKey),      text(kModelHashKey), number(kBranchStepKey),
                    text(kGroupingHashKey)};
}

std::optional<Provenance> Provenance::of_file(const std::string& path) {
  if (!is_regular_file(path)) return std::nullopt;
  try {
    return from(parse_safetensors(MappedFile(path).bytes(), path).metadata);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace stoker
