#include "data/loader.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/random.h"

namespace stoker {
namespace {

// A Feistel network permutes the next power of four; stepping on until the value falls under
// `count` makes that a permutation of [0, count), with no table.
int64_t permute(int64_t index, int64_t count, uint64_t key) {
  const int half_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = static_cast<uint64_t>(index) >> half_bits;
    uint64_t right = index & mask;
    Random round_keys(key);
    for (int round = 0; round < 8; ++round) {
      left = std::exchange(right, left ^ (Random(round_keys.next() ^ right).next() & mask));
    }
    index = static_cast<int64_t>(left << half_bits | right);
  } while (index >= count);
  return index;
}

}  // namespace

Loader::Loader(Split split, int64_t context, RowOrder order, uint64_t seed)
    : tokens_(split.tokens),
      context_(context),
      stride_(split.packed_context > 0 ? context + 1 : context),
      order_(order),
      seed_(Random(seed, "data order").next()) {
  if (tokens_.size() < 2) {
    fail_input("the data has {} tokens, and predicting one takes at least 2; add more text",
               tokens_.size());
  }
  if (split.packed_context > 0 && split.packed_context != context) {
    fail_input(
        "the data was packed for a context of {0}, not {1}; set model.context={0} or prepare it "
        "again with --pack {1}",
        split.packed_context, context);
  }
  if (split.mixture) dealer_.emplace(split.mixture->stages, context);
  for (size_t i = 0; i < (split.mixture ? split.mixture->sources.size() : 1); ++i) {
    Source source{split.mixture ? split.source(i).tokens : tokens_};
    if (source.tokens.has_conversations()) {
      source.conversations = std::make_shared<const ConversationRows>(source.tokens, context);
    }
    sources_.push_back(std::move(source));
  }
}

int64_t Loader::first_token(int64_t row, int64_t tokens) const {
  if (order_ == RowOrder::sequential) return row * stride_;
  // An epoch has the rows that start inside it.
  const int64_t epoch = row * stride_ / tokens;
  const int64_t begin = ceil_div(epoch * tokens, stride_);
  const int64_t end = ceil_div((epoch + 1) * tokens, stride_);
  return (begin + permute(row - begin, end - begin, Random(seed_ + epoch).next())) * stride_;
}

void Loader::read_row(int64_t row, std::span<int32_t> tokens) const {
  const auto [index, number] = dealer_ ? dealer_->deal(row) : RowDealer::Row{0, row};
  const Source& source = sources_[index];
  if (source.tokens.empty()) fail_run("a source of the mixture has no tokens in this split");
  if (!source.conversations) {
    source.tokens.read(first_token(number, source.tokens.size()), tokens.first(context_ + 1));
    return;
  }
  const int64_t rows = source.conversations->size();
  const uint64_t key = Random(seed_ + number / rows).next();
  source.conversations->read(
      order_ == RowOrder::sequential ? number % rows : permute(number % rows, rows, key), tokens);
}

void Loader::read_batch(int64_t first_row, std::span<int32_t> inputs,
                        std::span<int32_t> targets) const {
  std::vector<int32_t> tokens(context_ + 1);
  for (int64_t row = 0; row < std::ssize(inputs) / context_; ++row) {
    read_row(first_row + row, tokens);
    std::copy_n(tokens.begin(), context_, &inputs[row * context_]);
    std::copy_n(tokens.begin() + 1, context_, &targets[row * context_]);
  }
}

int64_t Loader::full_rows() const {
  if (!dealer_ && sources_[0].conversations) return sources_[0].conversations->size();
  return (tokens_.size() - 1 + stride_ - context_) / stride_;
}

int64_t Loader::scored_targets() const {
  return full_rows() > 0 ? full_rows() * context_ : tokens_.size() - 1;
}

double Loader::epochs(int64_t rows) const {
  if (!dealer_ && sources_[0].conversations) {
    return static_cast<double>(rows) / static_cast<double>(full_rows());
  }
  return static_cast<double>(rows * stride_) / static_cast<double>(tokens_.size());
}

}  // namespace stoker
