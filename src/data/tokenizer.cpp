#include "data/tokenizer.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/files.h"
#include "core/text.h"
#include "data/hub.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

constexpr int64_t kMostJsonBytes = 64 * kMiB;

// A class of transformers' may build a tokenizer otherwise than its tokenizer.json says.
bool may_be_rebuilt(const std::string& folder, const PublishedFiles& published) {
  if (path_exists(join_path(folder, kPublishedName))) return false;
  const std::optional<std::string> name = published.tokenizer_setting("tokenizer_class");
  if (!name) return published.files.contains(kModelConfigName);
  return !is_plain_tokenizer_class(*name);
}

std::optional<int32_t> declared_end(const Tokenizer& tokenizer, const PublishedFiles& published) {
  if (const std::optional<std::string> spelling = published.tokenizer_setting("eos_token")) {
    for (auto id = static_cast<int32_t>(tokenizer.vocab_size()); id-- > 0;) {
      if (tokenizer.token(id) == *spelling) return id;
    }
  }
  // A config may hold its class's default id, which is then some ordinary token.
  for (const int64_t id : published.stop_ids()) {
    if (id < kMaxVocab && tokenizer.is_special(static_cast<int32_t>(id))) return id;
  }
  return std::nullopt;
}

}  // namespace

struct Tokenizer::Roles {
  PublishedFiles published;
  std::optional<int32_t> end;
  std::vector<int64_t> stop_ids;
};

Tokenizer Tokenizer::load(const std::string& source) {
  if (lower_case(source) == "bytes" && !is_regular_file(source)) return bytes();
  const std::string path = local_or_downloaded(source, HubFiles::tokenizer);
  if (is_folder(path)) return from_folder(path);
  const bool sentencepiece = path.ends_with(".model") && is_regular_file(path);
  return from_json(
      sentencepiece ? converted_tokenizer_json(path) : read_text_file(path, kMostJsonBytes), path);
}

bool Tokenizer::is_in_folder(const std::string& folder) {
  const auto holds = [&](const char* name) { return path_exists(join_path(folder, name)); };
  return holds("tokenizer.json") || holds("tokenizer.model") || holds("spiece.model") ||
         (holds("vocab.json") && holds("merges.txt"));
}

Tokenizer Tokenizer::from_folder(const std::string& folder) {
  if (!is_in_folder(folder)) {
    fail_input(
        "{} has no tokenizer.json, no tokenizer.model, and no vocab.json with merges.txt; name "
        "the folder that has",
        folder);
  }
  PublishedFiles published = PublishedFiles::in_folder(folder);
  if (const std::string path = join_path(folder, "tokenizer.json"); path_exists(path)) {
    const Tokenizer stored = from_json(read_text_file(path, kMostJsonBytes), path);
    if (stored.model().spec().needs_library.empty() || !may_be_rebuilt(folder, published)) {
      return stored.with(std::move(published));
    }
  }
  return from_json(converted_tokenizer_json(folder), folder).with(std::move(published));
}

Tokenizer Tokenizer::from_json(std::string json, const std::string& name) {
  return Tokenizer(parse_tokenizer_json(std::move(json), name));
}

Tokenizer Tokenizer::bytes() {
  TokenizerSpec spec = byte_alphabet();
  spec.split_patterns = {kDefaultSplitPattern};  // changes no id, and lets words be cached
  add_special_token(spec, "<|bos|>");
  return Tokenizer(std::move(spec));
}

Tokenizer::Tokenizer(TokenizerSpec spec)
    : model_(std::make_shared<BpeModel>(std::move(spec))), roles_(std::make_shared<Roles>()) {}

const std::string& Tokenizer::json() const { return model_->spec().json; }

void Tokenizer::save(const std::string& path) const {
  write_file(path, json());
  save_published(parent_folder(path));
}

void Tokenizer::save_published(const std::string& folder) const {
  const std::string path = join_path(folder, kPublishedName);
  published().files.empty() ? remove_file(path) : write_file(path, published().json());
}

const PublishedFiles& Tokenizer::published() const { return roles_->published; }

Tokenizer Tokenizer::with(PublishedFiles published) const {
  const auto roles = std::make_shared<Roles>();
  roles->end = declared_end(*this, published);
  if (roles->end == model_->spec().bos) roles->end.reset();
  if (published.with_weights) {
    roles->stop_ids = published.stop_ids();
  } else if (roles->end) {
    roles->stop_ids = {*roles->end};
  }
  roles->published = std::move(published);
  Tokenizer result = *this;
  result.roles_ = roles;
  return result;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  if (std::ssize(text) > 512 * kMiB) {
    fail_input("cannot encode over 512 MiB of text at once; use `stoker prepare`");
  }
  std::vector<int32_t> ids;
  Encoder(*model_).encode(repair_utf8(text), ids, options);
  return ids;
}

std::vector<int32_t> Tokenizer::encode_chat(std::span<const Message> messages,
                                            EncodeOptions options) const {
  require_chat_template();
  return model_->library().encode_chat(published(), messages, options);
}

std::vector<int32_t> Tokenizer::encode_conversations(std::span<const std::string_view> records,
                                                     const std::string& column) const {
  return model_->library().encode_conversations(*this, records, column);
}

void Tokenizer::require_chat_template() const {
  if (published().has_chat_template()) return;
  fail_input(
      "{} came with no chat template; give a plain prompt, or export the model to hf and put a "
      "chat_template.jinja in that folder",
      model_->spec().name);
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) text += token(id);
  if (model_->spec().drops_first_space && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

std::string_view Tokenizer::token(int32_t id) const {
  return id >= 0 && id < vocab_size() ? model_->spec().tokens[id] : std::string_view();
}

bool Tokenizer::is_special(int32_t id) const {
  return id >= 0 && id < vocab_size() && model_->is_special(id);
}

std::vector<int32_t> Tokenizer::byte_lengths() const {
  std::vector<int32_t> lengths(vocab_size());
  for (int32_t id = 0; id < vocab_size(); ++id) {
    lengths[id] = is_special(id) ? 0 : static_cast<int32_t>(token(id).size());
  }
  return lengths;
}

int64_t Tokenizer::vocab_size() const { return std::ssize(model_->spec().tokens); }

bool Tokenizer::agrees_with(const Tokenizer& other) const {
  for (int32_t id = 0; id < std::min(vocab_size(), other.vocab_size()); ++id) {
    if (token(id) != other.token(id) && !(is_special(id) && other.is_special(id))) return false;
  }
  return true;
}

int32_t Tokenizer::bos() const {
  const TokenizerSpec& spec = model_->spec();
  if (spec.bos != kNoToken) return spec.bos;
  fail_input("{} has no special token to start documents with; add one to its added_tokens",
             spec.name);
}

bool Tokenizer::adds_bos() const { return model_->spec().adds_bos; }

bool Tokenizer::prompts_need_bos() const { return !published().with_weights || adds_bos(); }

std::optional<int32_t> Tokenizer::end() const { return roles_->end; }

bool Tokenizer::stops_at(int32_t id) const { return std::ranges::count(roles_->stop_ids, id) > 0; }

}  // namespace stoker
