#include "data/tokenizer/published.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/files.h"
#include "core/json.h"
#include "core/log.h"

namespace stoker {
namespace {

constexpr int64_t kVersion = 1;
constexpr int64_t kMostFileBytes = 8 * kMiB;
constexpr int64_t kMostPublishedBytes = 32 * kMiB;

constexpr const char* kTemplateName = "chat_template.jinja";
constexpr std::string_view kTemplateFolder = "additional_chat_templates/";
constexpr const char* kSentencePieceName = "tokenizer.model";  // llama.cpp needs its scores
constexpr std::array kNames = {kModelConfigName,   kGenerationConfigName, kTokenizerConfigName,
                               kSpecialTokensName, kAddedTokensName,      kTemplateName,
                               kSentencePieceName};

bool describes_the_model(const std::string& name) {
  return name == kModelConfigName || name == kGenerationConfigName;
}

void check_contents(const std::string& name, const std::string& text, const std::string& label) {
  if (name.ends_with(".json") && !parse_json(text, label).is_object()) {
    fail_input("{} should be a JSON object", label);
  }
}

Json member(const PublishedFiles& published, const char* file, const std::string& key) {
  const auto found = published.files.find(file);
  return found == published.files.end() ? Json() : parse_json(found->second, file)[key];
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names(kNames.begin(), kNames.end());
  if (const std::string more = join_path(folder, kTemplateFolder); is_folder(more)) {
    for (const std::string& name : list_folder(more)) {
      names.push_back(std::string(kTemplateFolder) + name);
    }
  }
  std::erase_if(names, [&](const std::string& name) {
    return !PublishedFiles::is_known_name(name) || !is_regular_file(join_path(folder, name));
  });
  return names;
}

}  // namespace

PublishedFiles PublishedFiles::in_folder(const std::string& folder) {
  const std::string bundle = join_path(folder, kPublishedName);
  PublishedFiles published;
  if (is_regular_file(bundle)) {
    published.files = from_json(read_file(bundle, kMostPublishedBytes), bundle).files;
  }
  for (const std::string& name : names_in(folder)) {
    const std::string path = join_path(folder, name);
    try {
      std::string text = name == kSentencePieceName ? read_file(path, kMostFileBytes)
                                                    : read_text_file(path, kMostFileBytes);
      check_contents(name, text, path);
      published.files[name] = std::move(text);
    } catch (const InputError& error) {
      note("warning: {}. It is left out; repair it to keep its settings", error.what());
    }
  }
  return published;
}

// Each file is a string, but for the binary one, which is a list of bytes.
PublishedFiles PublishedFiles::from_json(std::string_view text, const std::string& name) {
  const Json root = parse_json(text, name);
  try {
    if (root.at("version") != kVersion) {
      fail_input("{} keeps a tokenizer's settings in a newer format; upgrade stoker", name);
    }
    PublishedFiles published{.with_weights = root.at("with_weights").get<bool>()};
    for (const auto& [file, value] : root.at("files").get_ref<const Json::object_t&>()) {
      if (!is_known_name(file)) continue;
      std::string& contents = published.files[file];
      if (file == kSentencePieceName) {
        for (const Json& byte : value) contents += static_cast<char>(byte.get<uint8_t>());
      } else {
        contents = value.get<std::string>();
      }
      check_contents(file, contents, fmt::format("{}: {}", name, file));
    }
    return published;
  } catch (const Json::exception& error) {
    fail_input("{} is damaged ({}); get a whole copy", name, reason_of(error));
  }
}

std::string PublishedFiles::json() const {
  Json contents = Json::object();
  for (const auto& [name, text] : files) {
    contents[name] = name == kSentencePieceName
                         ? Json(std::vector<uint8_t>(text.begin(), text.end()))
                         : Json(text);
  }
  const Json root = {{"version", kVersion}, {"with_weights", with_weights}, {"files", contents}};
  return root.dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool PublishedFiles::is_known_name(const std::string& name) {
  return std::ranges::count(kNames, name) > 0 ||
         (name.starts_with(kTemplateFolder) && name.ends_with(".jinja") &&
          name.find_first_of(std::string_view("/\n\0", 3), kTemplateFolder.size()) ==
              std::string::npos);
}

bool PublishedFiles::has_chat_template() const {
  return files.contains(kTemplateName) ||
         !member(*this, kTokenizerConfigName, "chat_template").is_null();
}

// transformers reads the older file only for a config that does not list the added tokens.
std::optional<std::string> PublishedFiles::tokenizer_setting(const std::string& key) const {
  const bool recent = member(*this, kTokenizerConfigName, "added_tokens_decoder").is_object();
  Json value = recent ? Json() : member(*this, kSpecialTokensName, key);
  if (value.is_null()) value = member(*this, kTokenizerConfigName, key);
  const Json& text = value.is_object() ? value["content"] : value;
  return text.is_string() ? std::optional(text.get<std::string>()) : std::nullopt;
}

std::vector<int64_t> PublishedFiles::stop_ids() const {
  const char* file =
      files.contains(kGenerationConfigName) ? kGenerationConfigName : kModelConfigName;
  std::vector<int64_t> ids;
  for (const Json& id : member(*this, file, "eos_token_id")) {  // a number is its own element
    if (id.is_number_integer()) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

void PublishedFiles::stop_also_at(int64_t id) {
  std::vector<int64_t> ids = stop_ids();
  if (std::ranges::count(ids, id) > 0) return;
  ids.push_back(id);
  std::string& text = files[kGenerationConfigName];
  Json settings = text.empty() ? Json::object() : parse_json(text, kGenerationConfigName);
  settings["eos_token_id"] = ids;
  settings.erase("_from_model_config");
  text = settings.dump(2) + "\n";
}

void PublishedFiles::take_tokenizer_files(const PublishedFiles& other) {
  std::erase_if(files, [](const auto& file) {
    return !describes_the_model(file.first) && file.first != kSentencePieceName;
  });
  for (const auto& [name, text] : other.files) {
    if (!describes_the_model(name)) files[name] = text;
  }
}

}  // namespace stoker
