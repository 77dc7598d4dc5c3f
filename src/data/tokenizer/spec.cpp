#include "data/tokenizer/spec.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "data/tokenizer/spelling.h"
#include "data/tokenizer/splitter.h"

namespace stoker {
namespace {

const Json& field(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

const std::string& text_of(const Json& value) { return value.get_ref<const std::string&>(); }

bool is_on(const Json& object, const char* key) {
  const Json& value = field(object, key);
  if (value.is_string()) return !text_of(value).empty();
  return !value.is_null() && value != false && value != 0;
}

// The steps of a pipeline stage, which is absent, one step or a Sequence of them.
std::vector<const Json*> steps_of(const Json& stage, const char* list_key) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& step : stage.at(list_key)) {
    for (const Json* inner : steps_of(step, list_key)) steps.push_back(inner);
  }
  return steps;
}

class SpecReader {
 public:
  explicit SpecReader(TokenizerSpec& spec) : spec_(spec) {}

  void read(const Json& root) {
    const Json& model = root.at("model");
    if (is_on(model, "dropout")) {
      fail_input("{} uses dropout, which gives other ids each time; set it to null in a copy",
                 spec_.name);
    }
    const Json& type = field(model, "type");
    if (!type.is_null() && type != "BPE") leave_to_library("the model " + text_of(type));
    if (!model.contains("merges")) leave_to_library("a model without merges");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
      require_off(model, key);
    }
    for (const Json* step : steps_of(field(root, "normalizer"), "normalizers")) {
      const std::string& kind = text_of(step->at("type"));
      if (kind != "NFC") leave_to_library("the normalizer " + kind);
      spec_.nfc = true;
    }
    read_pre_tokenizer(field(root, "pre_tokenizer"));
    if (!byte_level_) read_piece_spelling(model, field(root, "decoder"));
    spec_.ignore_merges = model.value("ignore_merges", false);
    id_limit_ = std::min<int64_t>(kMaxVocab, 2 * std::ssize(model.at("vocab")) +
                                                 std::ssize(field(root, "added_tokens")) + 1024);
    read_vocabulary(model);
    for (const Json& token : field(root, "added_tokens")) read_added_token(token);
    read_bos(field(root, "post_processor"));
    if (spec_.needs_library.empty()) {
      for (const Json& merge : model.at("merges")) read_merge(merge);
    } else {
      spec_.split_patterns.clear();
    }
  }

 private:
  void leave_to_library(const std::string& feature) {
    if (spec_.needs_library.empty()) spec_.needs_library = fmt::format("it uses {:.100}", feature);
  }

  void require_off(const Json& object, const char* key) {
    if (is_on(object, key)) leave_to_library(key);
  }

  void read_split(const Json& step) {
    const std::string& behavior = text_of(step.at("behavior"));
    if (behavior != "Isolated") return leave_to_library("the Split behavior " + behavior);
    const Json& pattern = field(step.at("pattern"), "Regex");
    if (pattern.is_null()) return leave_to_library("a Split pattern that is no Regex");
    require_off(step, "invert");
    if (!Splitter::accepts(text_of(pattern))) leave_to_library("an unusual or bad split pattern");
    spec_.split_patterns.push_back(text_of(pattern));
  }

  void read_pre_tokenizer(const Json& stage) {
    const std::vector<const Json*> steps = steps_of(stage, "pretokenizers");
    if (steps.size() > 16) fail_input("{} has over 16 pre-tokenizers; give another", spec_.name);
    for (const Json* step : steps) {
      const std::string& type = text_of(step->at("type"));
      if (byte_level_) leave_to_library("the pre-tokenizer " + type + " after ByteLevel");
      if (type == "ByteLevel") {
        byte_level_ = true;
        require_off(*step, "add_prefix_space");
        if (step->value("use_regex", true)) spec_.split_patterns.emplace_back(kGpt2SplitPattern);
      } else if (type == "Digits") {
        const bool each = step->value("individual_digits", false);
        spec_.split_patterns.emplace_back(each ? R"(\p{N})" : R"(\p{N}+)");
      } else if (type == "Split") {
        read_split(*step);
      } else {
        leave_to_library("the pre-tokenizer " + type);
      }
    }
    if (!byte_level_) leave_to_library("a pre_tokenizer without ByteLevel");
  }

  void read_piece_spelling(const Json& model, const Json& decoder) {
    const auto mark = [&](const char* key) {
      return is_on(model, key) ? text_of(model.at(key)) : std::string();
    };
    pieces_.byte_fallback = is_on(model, "byte_fallback");
    pieces_.inner_prefix = mark("continuing_subword_prefix");
    pieces_.word_suffix = mark("end_of_word_suffix");
    pieces_.spaced_words = !pieces_.inner_prefix.empty() || field(model, "type") == "WordLevel";
    spec_.drops_first_space = pieces_.spaced_words;
    for (const Json* step : steps_of(decoder, "decoders")) {
      const Json& type = step->at("type");
      byte_level_ |= type == "ByteLevel";
      if (type == "Strip") spec_.drops_first_space = is_on(*step, "start");
      if (type == "Metaspace") {
        pieces_.space = text_of(step->at("replacement"));
        spec_.drops_first_space =
            field(*step, "prepend_scheme") != "never" && field(*step, "add_prefix_space") != false;
      }
    }
  }

  int32_t define_token(const Json& id, std::string bytes) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(id_limit_)) {
      fail_input("{} has the token id {:.40}; its ids must be whole numbers under {}", spec_.name,
                 id.dump(), id_limit_);
    }
    const auto index = id.get<size_t>();
    spec_.tokens.resize(std::max(spec_.tokens.size(), index + 1));
    spec_.tokens[index] = std::move(bytes);
    return static_cast<int32_t>(index);
  }

  void read_vocabulary(const Json& model) {
    const auto define = [&](const std::string& text, const Json& id) {
      ids_[text] = define_token(id, byte_level_ ? spelling_.read(text) : pieces_.read(text));
    };
    const Json& vocab = model.at("vocab");
    if (vocab.is_array()) {  // a Unigram model's pieces with their scores
      leave_to_library("the model Unigram");
      for (size_t id = 0; id < vocab.size(); ++id) define(text_of(vocab[id].at(0)), id);
    } else {
      for (const auto& [text, id] : vocab.get_ref<const Json::object_t&>()) define(text, id);
    }
    for (int byte = 0; byte < 256; ++byte) {
      const auto found = ids_.find(spelling_.spell(std::string(1, static_cast<char>(byte))));
      spec_.byte_ids[byte] = found == ids_.end() ? kNoToken : found->second;
      if (found == ids_.end()) require_off(model, "unk_token");
    }
  }

  // Older files write a merge as "left right", newer ones as a pair.
  void read_merge(const Json& merge) {
    const size_t space = merge.is_string() ? text_of(merge).find(' ') : 0;
    const auto left = merge.is_string() ? text_of(merge).substr(0, space) : text_of(merge.at(0));
    const auto right = merge.is_string() ? text_of(merge).substr(space + 1) : text_of(merge.at(1));
    const auto id = [&](const std::string& text) {
      if (const auto found = ids_.find(text); found != ids_.end()) return found->second;
      fail_input("{}: merge {} needs a token that is not in the vocabulary; get a whole copy",
                 spec_.name, spec_.merges.size() + 1);
    };
    spec_.merges.push_back({id(left), id(right), id(left + right)});
  }

  void read_added_token(const Json& token) {
    const bool special = token.value("special", false);
    for (const char* key : {"single_word", "lstrip", "rstrip"}) {
      if (!special) require_off(token, key);
      spec_.specials_need_library |= is_on(token, key);
    }
    const std::string& text = text_of(token.at("content"));
    const int32_t id =
        define_token(token.at("id"), special || byte_level_ ? text : pieces_.with_spaces(text));
    spec_.added.push_back({id, special, token.value("normalized", !special)});
  }

  void read_bos(const Json& stage) {
    for (const Json* step : steps_of(stage, "processors")) {
      const Json& first = step->at("type") == "TemplateProcessing"
                              ? field(step->at("single").at(0), "SpecialToken")
                              : field(*step, "cls");  // BERT's and RoBERTa's
      if (first.is_null()) continue;
      const std::string& spelling = text_of(first.is_array() ? first.at(0) : first.at("id"));
      for (const AddedToken& token : spec_.added) {
        if (spec_.tokens[token.id] == spelling) spec_.bos = token.id;
      }
    }
    spec_.adds_bos = spec_.bos != kNoToken;
  }

  TokenizerSpec& spec_;
  bool byte_level_ = false;
  ByteSpelling spelling_;
  PieceSpelling pieces_;
  std::unordered_map<std::string_view, int32_t> ids_;  // by spelling
  int64_t id_limit_ = 0;
};

std::string quote(const std::string& text) { return Json(text).dump(); }

void append_item(std::string& list, const std::string& item) {
  list += list.empty() ? "\n    " : ",\n    ";
  list += item;
}

}  // namespace

TokenizerSpec byte_alphabet() {
  TokenizerSpec spec;
  for (int32_t byte = 0; byte < 256; ++byte) {
    spec.tokens.emplace_back(1, static_cast<char>(byte));
    spec.byte_ids[byte] = byte;
  }
  return spec;
}

void add_special_token(TokenizerSpec& spec, const std::string& spelling) {
  const std::string bytes = ByteSpelling().read(spelling);
  if (spelling.empty() || repair_utf8(spelling) != spelling ||
      std::ranges::find(spec.tokens, bytes) != spec.tokens.end()) {
    fail_input("\"{}\" is a token already or no valid text; spell special tokens like <|name|>",
               spelling);
  }
  spec.added.push_back({static_cast<int32_t>(spec.tokens.size()), true, false});
  spec.tokens.push_back(spelling);
}

TokenizerSpec parse_tokenizer_json(std::string json, const std::string& name) {
  TokenizerSpec spec;
  spec.name = name;
  try {
    SpecReader(spec).read(parse_json(json, name));
  } catch (const Json::exception& error) {
    fail_input("{} is not a Hugging Face tokenizer.json: {}", name, reason_of(error));
  }
  spec.json = std::move(json);
  return spec;
}

std::string write_tokenizer_json(const TokenizerSpec& spec) {
  const ByteSpelling spelling;
  std::vector<std::string> quoted;
  for (const std::string& token : spec.tokens) quoted.push_back(quote(spelling.spell(token)));

  std::string added, vocab, merges, split;
  for (const AddedToken& token : spec.added) {
    quoted[token.id] = quote(spec.tokens[token.id]);
    append_item(added, fmt::format(R"({{"id": {}, "content": {}, "special": {}, "normalized": {}, )"
                                   R"("single_word": false, "lstrip": false, "rstrip": false}})",
                                   token.id, quoted[token.id], token.special, token.normalized));
  }
  for (size_t id = 0; id < quoted.size(); ++id) {
    append_item(vocab, fmt::format("{}: {}", quoted[id], id));
  }
  for (const Merge& merge : spec.merges) {
    append_item(merges, quote(spelling.spell(spec.tokens[merge.left]) + " " +
                              spelling.spell(spec.tokens[merge.right])));
  }
  for (const std::string& pattern : spec.split_patterns) {
    append_item(split, fmt::format(R"({{"type": "Split", "pattern": {{"Regex": {}}}, )"
                                   R"("behavior": "Isolated", "invert": false}})",
                                   quote(pattern)));
  }
  const std::string byte_level =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false})";
  append_item(split, byte_level);
  return fmt::format(R"({{
  "version": "1.0",
  "added_tokens": [{}],
  "normalizer": null,
  "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [{}]}},
  "post_processor": null,
  "decoder": {},
  "model": {{"type": "BPE", "vocab": {{{}}},
  "merges": [{}]}}
}}
)",
                     added, split, byte_level, vocab, merges);
}

}  // namespace stoker
