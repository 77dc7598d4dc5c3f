#include "data/conversation_rows.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/token_marks.h"

namespace stoker {

ConversationRows::ConversationRows(TokenStream tokens, int64_t context)
    : tokens_(std::move(tokens)), row_tokens_(context + 1) {
  constexpr int64_t kBlockTokens = 1 << 16;
  Stretch conversation;
  int64_t answer_tokens = 0;
  std::vector<int32_t> block;
  for (int64_t first = 0; first < tokens_.size(); first += kBlockTokens) {
    block.resize(std::min(kBlockTokens, tokens_.size() - first));
    tokens_.read_marked(first, block);
    for (const int32_t token : block) {
      if (starts_example(token) && conversation.count > 0) {
        place(conversation, std::exchange(answer_tokens, 0));
        conversation = {conversation.first + conversation.count, 0};
      }
      if (++conversation.count <= row_tokens_ && is_scored(token)) ++answer_tokens;
    }
  }
  place(conversation, answer_tokens);
  if (!rows_.empty()) return;
  fail_input(
      "none of the {} conversation(s) reaches an answer within {} tokens; raise "
      "train.sequence_length, and model.context if it is less",
      counts_.conversations, context);
}

void ConversationRows::place(Stretch conversation, int64_t answer_tokens) {
  ++counts_.conversations;
  if (answer_tokens == 0) {
    ++counts_.left_out;
    return;
  }
  counts_.answer_tokens += answer_tokens;
  if (conversation.count > row_tokens_) {
    ++counts_.cut;
    conversation.count = row_tokens_;
  }
  if (!rows_.empty() && rows_.back().first + rows_.back().count == conversation.first &&
      rows_.back().count + conversation.count <= row_tokens_) {
    rows_.back().count += conversation.count;
  } else {
    rows_.push_back(conversation);
  }
}

void ConversationRows::read(int64_t row, std::span<int32_t> tokens) const {
  const auto [first, count] = rows_.at(row);
  tokens_.read_marked(first, tokens.first(count));
  std::ranges::fill(tokens.subspan(count, row_tokens_ - count), kMarks);
}

void describe_conversations(const Split& split, const std::string& which, int64_t context,
                            int64_t rows_read) {
  if (!split.tokens.has_conversations()) return;
  if (split.mixture) {
    const std::vector<int64_t> reads = RowDealer(split.mixture->stages, context).counts(rows_read);
    for (size_t i = 0; i < reads.size(); ++i) {
      describe_conversations(split.source(i),
                             fmt::format("{} ({})", which, split.mixture->sources[i].name), context,
                             reads[i]);
    }
    return;
  }
  const ConversationRows rows(split.tokens, context);
  const auto [conversations, cut, left_out, answer_tokens] = rows.counts();
  const double epochs = static_cast<double>(rows_read) / static_cast<double>(rows.size());
  note("chat     {}: {} conversation(s) with {} tokens of answers in {} row(s){}", which,
       conversations, answer_tokens, rows.size(),
       rows_read > 0 ? fmt::format("; {:.3g} epochs", epochs) : "");
  if (cut + left_out == 0) return;
  note(
      "warning: {} of them lose their end and {} are left out, as train.sequence_length is only {}",
      cut, left_out, context);
}

}  // namespace stoker
