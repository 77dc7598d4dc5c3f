#include "data/prepare/conversations.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/token_marks.h"
#include "data/prepare/corpus.h"
#include "data/prepare/destination.h"
#include "data/prepare/listing.h"
#include "data/prepare/worker_ring.h"

namespace stoker {
namespace {

constexpr int64_t kMostHeldOutBytes = 8 * kMiB;
constexpr int64_t kHeldOutShare = 20;

struct ConversationEncoder {
  void run(const std::vector<Passage>& batch) {
    std::vector<std::string_view> records;
    records.reserve(batch.size());
    for (const Passage& passage : batch) records.push_back(passage.text);
    tokens.clear();
    if (!records.empty()) tokens = tokenizer->encode_conversations(records, column);
    unanswered = std::ssize(batch) - std::ranges::count_if(tokens, starts_example);
  }

  const Tokenizer* tokenizer;
  std::string column;
  std::vector<int32_t> tokens;
  int64_t unanswered = 0;
};

class ConversationWriter {
 public:
  ConversationWriter(ShardWriter shards, std::optional<int64_t> most_tokens,
                     const PrepareOptions& options)
      : shards_(std::move(shards)),
        most_tokens_(most_tokens.value_or(std::numeric_limits<int64_t>::max())),
        ring_(worker_threads(options), {&*options.tokenizer, options.read.column.value_or("")},
              [this](const ConversationEncoder& batch) { collect(batch); }) {}

  void add(Passage record) { ring_.add(std::move(record)); }

  ShardWriter& finish() {
    ring_.finish();
    shards_.close();
    return shards_;
  }

  int64_t unanswered() const { return unanswered_; }

 private:
  // The conversation that reaches the limit is kept whole.
  void collect(const ConversationEncoder& batch) {
    unanswered_ += batch.unanswered;
    const int64_t room =
        std::clamp<int64_t>(most_tokens_ - shards_.size(), 0, std::ssize(batch.tokens));
    const auto end = std::find_if(batch.tokens.begin() + room, batch.tokens.end(), starts_example);
    shards_.write({batch.tokens.begin(), end});
  }

  ShardWriter shards_;
  int64_t most_tokens_;
  int64_t unanswered_ = 0;
  WorkerRing<ConversationEncoder> ring_;
};

// Each passage is a record's place, for errors, then a zero byte, then its JSON.
void read_records(std::vector<Input>& inputs, const ReadOptions& how, PrepareSummary& summary,
                  const PassageSink& sink) {
  Progress progress("tokenizing");
  Findings findings;
  for (Input& input : inputs) {
    int64_t number = 0;
    const TextSink take = [&](std::string_view record, bool /*ends_document*/) {
      summary.text_bytes += std::ssize(record);
      progress.update(-1, fmt::format("{} conversations", ++summary.documents));
      sink({fmt::format("{}, record {}{}{}", input.name(), ++number, '\0', record)});
    };
    input.read(how, take, findings);
  }
}

}  // namespace

PrepareSummary prepare_conversations(const PrepareOptions& options, std::vector<Input> inputs,
                                     std::vector<Input> val_inputs) {
  if (!options.tokenizer) {
    fail_input(
        "{} holds conversations, which need the model's tokenizer and chat template; name the "
        "model with --tokenizer for `stoker prepare`, or with --init for `stoker train`",
        options.inputs.at(0));
  }
  if (options.packed_context) {
    fail_input("conversations are packed when a run starts, for its own context; leave out --pack");
  }
  const bool holds_out = options.val_inputs.empty() && val_inputs.empty();
  note("training conversations:   {}\nvalidation conversations: {}", describe(inputs),
       holds_out ? "the end of those, held out" : describe(val_inputs));

  const Destination destination(options);
  PrepareSummary summary{.vocab = options.tokenizer->vocab_size()};
  ConversationWriter train(destination.writer("train", summary.vocab), std::nullopt, options);
  ConversationWriter val(destination.writer("val", summary.vocab), options.val_tokens, options);

  // The share is of records, so that every form of a file has the same split.
  std::deque<Passage> held;
  int64_t held_bytes = 0;
  read_records(inputs, options.read, summary, [&](Passage record) {
    held_bytes += std::ssize(record.text);
    held.push_back(std::move(record));
    const int64_t most = holds_out ? summary.documents / kHeldOutShare : 0;
    for (; std::ssize(held) > most || held_bytes > kMostHeldOutBytes; held.pop_front()) {
      held_bytes -= std::ssize(held.front().text);
      train.add(std::move(held.front()));
    }
  });
  ShardWriter& train_shards = train.finish();
  for (Passage& record : held) val.add(std::move(record));
  read_records(val_inputs, options.read, summary,
               [&](Passage record) { val.add(std::move(record)); });
  ShardWriter& val_shards = val.finish();

  summary.train_tokens = train_shards.size();
  summary.val_tokens = val_shards.size();
  if (summary.train_tokens == 0) {
    fail_input("{} holds no answer to learn from; add turns with the role \"assistant\"",
               options.inputs.at(0));
  }
  if (const int64_t unanswered = train.unanswered() + val.unanswered(); unanswered > 0) {
    note("warning: skipped {} conversation(s) with no answer", unanswered);
    summary.documents -= unanswered;
  }
  if (summary.val_tokens == 0) note("warning: there is no conversation to validate on; see --val");
  destination.publish(options.tokenizer, train_shards, val_shards);
  return summary;
}

}  // namespace stoker
