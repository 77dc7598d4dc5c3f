#include "data/manifest.h"

#include <charconv>

#include "core/arithmetic.h"
#include "core/files.h"
#include "core/json.h"

namespace stoker {
namespace {

constexpr int kVersion = 1;
constexpr size_t kChecksumDigits = 8;

BlockChecksums parse_checksums(std::string_view digits, const std::string& name) {
  BlockChecksums sums;
  for (; !digits.empty(); digits.remove_prefix(kChecksumDigits)) {
    const char* end = digits.data() + std::min(digits.size(), kChecksumDigits);
    if (std::from_chars(digits.data(), end, sums.emplace_back(), 16).ptr - digits.data() !=
        kChecksumDigits) {
      fail_input("{} is damaged: {:.8} is no checksum; prepare the data again", name, digits);
    }
  }
  return sums;
}

}  // namespace

Manifest parse_manifest(std::string_view text, const std::string& name) {
  const Json root = parse_json(text, name);
  const auto count = [&](const Json& value) {
    if (value.is_number_unsigned() && value.get<uint64_t>() <= UINT32_MAX) {
      return value.get<int64_t>();
    }
    fail_input("{} is damaged: {:.40} is no count; prepare the data again", name, value.dump());
  };
  try {
    if (root.at("version") != kVersion) {
      fail_input("{} has version {:.40}, and only {} is known; prepare the data in a new folder",
                 name, root.at("version").dump(), kVersion);
    }
    Manifest manifest{.complete = root.at("complete"),
                      .packed_context = count(root.at("packed_context")),
                      .lossy_bytes = root.at("lossy_bytes"),
                      .data_hash = root.at("data_hash"),
                      .source_stamp = root.at("source_stamp")};
    for (const auto& [shard, tokens] : root.at("shard_tokens").get_ref<const Json::object_t&>()) {
      manifest.shard_tokens[shard] = count(tokens);
    }
    const auto checksums = root.value("shard_checksums", std::map<std::string, std::string>());
    for (const auto& [shard, digits] : checksums) {
      manifest.shard_checksums[shard] = parse_checksums(digits, name);
    }
    return manifest;
  } catch (const Json::exception& error) {
    fail_input("{} is damaged: {}; prepare the data again", name, reason_of(error));
  }
}

std::optional<Manifest> read_manifest(const std::string& folder) {
  const std::string path = join_path(folder, kManifestName);
  if (!path_exists(path)) return std::nullopt;
  return parse_manifest(read_text_file(path, 256 * kMiB), path);
}

void write_manifest(const std::string& folder, const Manifest& manifest) {
  Json root;
  root["version"] = kVersion;
  root["complete"] = manifest.complete;
  root["shard_tokens"] = manifest.shard_tokens;
  root["packed_context"] = manifest.packed_context;
  root["lossy_bytes"] = manifest.lossy_bytes;
  root["data_hash"] = manifest.data_hash;
  root["source_stamp"] = manifest.source_stamp;
  for (const auto& [shard, sums] : manifest.shard_checksums) {
    std::string digits;
    for (const uint32_t sum : sums) digits += fmt::format("{:0{}x}", sum, kChecksumDigits);
    root["shard_checksums"][shard] = digits;
  }
  write_file(join_path(folder, kManifestName), root.dump(2) + "\n");
}

}  // namespace stoker
