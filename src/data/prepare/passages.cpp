#include "data/prepare/passages.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/text.h"

namespace stoker {
namespace {

constexpr size_t kContextBytes = 512;  // looked at on each side of a cut
constexpr int64_t kMostHeldOut = 8 * kMiB;
constexpr int64_t kLeastHeldOut = 64;

size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && is_utf8_continuation(text[at])) --at;
  return at;
}

// L for a letter, N for a number, P for punctuation, and so on.
char category_at(std::string_view text, size_t at) {
  int32_t character = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()) + at,
                   static_cast<int64_t>(text.size() - at), &character);
  return utf8proc_category_string(std::max(character, 0))[0];
}

// The split patterns in common use never join a letter or digit to a following space or mark of
// punctuation, the apostrophe aside.
bool ends_word(std::string_view text, size_t at) {
  if (is_utf8_continuation(text[at]) || text[at] == '\'') return false;
  if (text[at] != ' ' && text[at] != '\n' && category_at(text, at) != 'P') return false;
  const char before = category_at(text, character_start(text, at - 1));
  return before == 'L' || before == 'N' || (text[at] == ' ' && (before == 'P' || before == 'S'));
}

bool keeps_tokens(std::string_view text, size_t at, const Tokenizer& tokenizer) {
  const size_t begin = character_start(text, at - std::min(at, kContextBytes));
  const size_t end = character_start(text, std::min(text.size(), at + kContextBytes));
  std::vector<int32_t> apart = tokenizer.encode(text.substr(begin, at - begin));
  for (const int32_t id : tokenizer.encode(text.substr(at, end - at), {.continues = true})) {
    apart.push_back(id);
  }
  return apart == tokenizer.encode(text.substr(begin, end - begin));
}

// BOS counts, so that empty documents fill the queue too.
int64_t weight_of(const Passage& passage) {
  return std::max<int64_t>(std::ssize(passage.text), 16);
}

}  // namespace

std::optional<size_t> find_word_end(std::string_view text, size_t limit,
                                    const Tokenizer* tokenizer) {
  int tries = 64;
  for (size_t at = std::min(limit + 1, text.size()); at-- > 1 && tries > 0;) {
    if (!ends_word(text, at)) continue;
    if (tokenizer == nullptr || keeps_tokens(text, at, *tokenizer)) return at;
    --tries;
  }
  return std::nullopt;
}

PassageCutter::PassageCutter(const Tokenizer* tokenizer, PassageSink sink)
    : tokenizer_(tokenizer), sink_(std::move(sink)) {}

void PassageCutter::add(std::string_view text, bool ends_document) {
  std::string& pending = pending_.text;
  pending += text;
  while (pending.size() > kLongestPassage + kContextBytes) {
    const size_t cut = find_word_end(pending, kLongestPassage, tokenizer_)
                           .value_or(character_start(pending, kLongestPassage));
    sink_({pending.substr(0, cut), std::exchange(pending_.starts_document, false)});
    pending.erase(0, cut);
  }
  pending_.ends_document = ends_document;
  if (ends_document) sink_(std::exchange(pending_, {.starts_document = true}));
}

HoldOut::HoldOut(const Tokenizer* tokenizer, PassageSink train)
    : tokenizer_(tokenizer), train_(std::move(train)) {}

void HoldOut::add(Passage passage) {
  held_bytes_ += weight_of(passage);
  total_bytes_ += weight_of(passage);
  held_.push_back(std::move(passage));
  while (held_bytes_ - weight_of(held_.front()) >= kMostHeldOut) release_oldest();
}

void HoldOut::release_oldest() {
  held_bytes_ -= weight_of(held_.front());
  train_(std::move(held_.front()));
  held_.pop_front();
}

void HoldOut::finish(const PassageSink& val) {
  if (held_.empty()) return;
  const int64_t share =
      std::min(std::clamp(total_bytes_ / 20, kLeastHeldOut, kMostHeldOut), total_bytes_ / 2);
  while (held_bytes_ - weight_of(held_.front()) >= share) release_oldest();

  // Keep documents whole if that costs no more than half of the share.
  size_t next_document = 0;
  int64_t after = held_bytes_;
  for (; next_document < held_.size(); after -= weight_of(held_[next_document++])) {
    if (held_[next_document].starts_document && after <= share) break;
  }
  if (2 * after >= share) {
    while (next_document-- > 0) release_oldest();
  } else if (held_bytes_ > share) {
    Passage& first = held_.front();
    const size_t limit = std::min<size_t>(held_bytes_ - share, first.text.size());
    size_t cut = find_word_end(first.text, limit, tokenizer_).value_or(0);
    if (cut == 0 || static_cast<int64_t>(limit - cut) > share) {
      cut = character_start(first.text, limit);
    }
    train_({first.text.substr(0, cut), std::exchange(first.starts_document, false)});
    first.text.erase(0, cut);
  }
  for (Passage& passage : std::exchange(held_, {})) val(std::move(passage));
}

}  // namespace stoker
