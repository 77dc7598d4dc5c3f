#include "data/tokenizer/library.h"

#include <utility>

#include "core/json.h"
#include "core/python.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

std::string as_line(const Json& request) {
  return request.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json template_files(const PublishedFiles& published) {
  Json files = Json::object();
  for (const auto& [name, text] : published.files) {
    if (!name.ends_with(".model") && name != kModelConfigName) files[name] = text;
  }
  return files;
}

}  // namespace

std::string converted_tokenizer_json(const std::string& path) {
  return PythonHelper({"convert-tokenizer", path}, "reading the tokenizer " + path).lines().at(0);
}

LibraryTokenizer::LibraryTokenizer(const TokenizerSpec& spec) : spec_(&spec) {}

LibraryTokenizer::~LibraryTokenizer() = default;

std::vector<int32_t> LibraryTokenizer::encode(std::string_view text, EncodeOptions options) const {
  return ask(as_line({{"text", text},
                      {"special_tokens", options.special_tokens},
                      {"continues", options.continues}}));
}

std::vector<int32_t> LibraryTokenizer::encode_chat(const PublishedFiles& published,
                                                   std::span<const Message> messages,
                                                   EncodeOptions options) const {
  Json request = {{"messages", Json::array()}, {"special_tokens", options.special_tokens}};
  for (const Message& message : messages) {
    request["messages"].push_back({{"role", message.role}, {"content", message.content}});
  }
  request["files"] = template_files(published);
  return ask(as_line(request));
}

std::vector<int32_t> LibraryTokenizer::encode_conversations(
    const Tokenizer& tokenizer, std::span<const std::string_view> records,
    const std::string& column) const {
  Json request = {{"records", Json::array()}, {"column", column}};
  for (const std::string_view record : records) request["records"].push_back(record);
  if (tokenizer.published().has_chat_template()) {
    request["files"] = template_files(tokenizer.published());
  } else {
    request["before"] =
        tokenizer.prompts_need_bos() ? Json::array({tokenizer.bos()}) : Json::array();
    request["end"] = tokenizer.end().value_or(tokenizer.bos());
  }
  return ask(as_line(request));
}

// A process that fails is not handed back.
std::vector<int32_t> LibraryTokenizer::ask(const std::string& request) const {
  std::unique_ptr<PythonHelper> process = take_process();
  auto ids = parse_json(process->ask(request), "Python's answer").get<std::vector<int32_t>>();
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(process));
  return ids;
}

std::unique_ptr<PythonHelper> LibraryTokenizer::take_process() const {
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    std::unique_ptr<PythonHelper> process = std::move(idle_.back());
    idle_.pop_back();
    return process;
  }
  const std::string subject = spec_->needs_library.empty()
                                  ? spec_->name
                                  : fmt::format("{} ({})", spec_->name, spec_->needs_library);
  auto process = std::make_unique<PythonHelper>(std::vector<std::string>{"encode", subject},
                                                subject, nullptr, PythonHelper::Asks::yes);
  process->ask(as_line(spec_->json));
  return process;
}

}  // namespace stoker
