#include "data/tokenizer/encoder.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>

#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

constexpr size_t kLongestCachedWord = 128;
constexpr int64_t kCachedBytes = 2 * kMiB;

std::string to_nfc(std::string_view text) {
  // Characters under U+0300 are in normal form wherever they stand.
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0xCC; })) return std::string(text);
  uint8_t* bytes = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                                 &bytes, utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  if (size < 0) fail_run("cannot normalise the text: {}", utf8proc_errmsg(size));
  const std::unique_ptr<uint8_t, decltype(&std::free)> owner(bytes, std::free);
  return {reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)};
}

}  // namespace

void Encoder::encode(std::string_view text, std::vector<int32_t>& ids, EncodeOptions options) {
  const TokenizerSpec& spec = model_->spec();
  if (!spec.needs_library.empty() || (options.special_tokens && spec.specials_need_library)) {
    const std::vector<int32_t> found = model_->library().encode(text, options);
    ids.insert(ids.end(), found.begin(), found.end());
    return;
  }
  finds_specials_ = options.special_tokens;
  encode_around_added(text, false, ids);
}

// Runs twice: on the text as it came, and then on each stretch between added tokens, normalised.
void Encoder::encode_around_added(std::string_view text, bool normalized,
                                  std::vector<int32_t>& ids) {
  const auto encode_stretch = [&](std::string_view stretch) {
    if (normalized) return encode_words(stretch, ids);
    if (!model_->spec().nfc) return encode_around_added(stretch, true, ids);
    encode_around_added(to_nfc(stretch), true, ids);
  };
  size_t done = 0;
  for (size_t at = 0; (finds_specials_ || model_->has_ordinary_added()) && at < text.size();) {
    const AddedToken* token = model_->added_at(text.substr(at), normalized);
    const size_t length = token == nullptr ? 1 : model_->spec().tokens[token->id].size();
    if (token != nullptr && (finds_specials_ || !token->special)) {
      encode_stretch(text.substr(done, at - done));
      ids.push_back(token->id);
      done = at + length;
    }
    at += length;
  }
  encode_stretch(text.substr(done));
}

void Encoder::encode_words(std::string_view text, std::vector<int32_t>& ids) {
  words_.clear();
  model_->splitter().split(text, words_);
  for (const std::string_view word : words_) {
    if (const int32_t number = cached_words_.find(word); number >= 0) {
      for (uint32_t i = cached_ends_[number]; i < cached_ends_[number + 1]; ++i) {
        ids.push_back(cached_ids_[i]);
      }
      continue;
    }
    const int64_t start = std::ssize(ids);
    const int64_t dropped_before = dropped_bytes_;
    const int32_t whole = model_->whole_word(word);
    whole == kNoToken ? merge_word(word, ids) : ids.push_back(whole);

    if (word.size() > kLongestCachedWord || dropped_bytes_ > dropped_before) continue;
    if (cached_words_.bytes() > kCachedBytes) {
      cached_words_ = {};
      cached_ids_.clear();
      cached_ends_.resize(1);
    }
    cached_words_.insert(word);
    cached_ids_.insert(cached_ids_.end(), ids.begin() + start, ids.end());
    cached_ends_.push_back(static_cast<uint32_t>(cached_ids_.size()));
  }
}

// Applies the earliest merge, leftmost first, until none is left: n log n even for a huge word.
void Encoder::merge_word(std::string_view word, std::vector<int32_t>& ids) {
  symbols_.clear();
  for (const char byte : word) {
    const int32_t id = model_->spec().byte_ids[static_cast<uint8_t>(byte)];
    const auto position = static_cast<int32_t>(symbols_.size());
    if (id != kNoToken) symbols_.push_back({id, position - 1, position + 1});
  }
  const auto end = static_cast<int32_t>(symbols_.size());
  dropped_bytes_ += std::ssize(word) - end;
  symbols_.push_back({kNoToken, end - 1, end});  // merges with nothing
  for (int32_t position = 0; position < end; ++position) offer_merge(position);

  while (!offers_.empty()) {
    std::ranges::pop_heap(offers_, std::greater());
    const Merge& merge = model_->spec().merges[offers_.back() >> 32];
    const auto position = static_cast<int32_t>(offers_.back());
    offers_.pop_back();
    Symbol& left = symbols_[position];
    Symbol& right = symbols_[left.next];
    if (left.id != merge.left || right.id != merge.right) continue;  // a neighbour merged first
    left.id = merge.result;
    left.next = right.next;
    right.id = kNoToken;
    symbols_[left.next].previous = position;
    if (left.previous >= 0) offer_merge(left.previous);
    offer_merge(position);
  }
  for (int32_t position = 0; position < end; position = symbols_[position].next) {
    ids.push_back(symbols_[position].id);
  }
}

void Encoder::offer_merge(int32_t position) {
  const Symbol& left = symbols_[position];
  const int32_t rank = model_->rank(left.id, symbols_[left.next].id);
  if (rank < 0) return;
  offers_.push_back(static_cast<uint64_t>(rank) << 32 | static_cast<uint32_t>(position));
  std::ranges::push_heap(offers_, std::greater());
}

}  // namespace stoker
