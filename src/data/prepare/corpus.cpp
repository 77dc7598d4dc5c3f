#include "data/prepare/corpus.h"

#include <sched.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "core/log.h"
#include "core/progress.h"
#include "core/text.h"
#include "data/prepare/listing.h"
#include "data/prepare/worker_ring.h"
#include "data/tokenizer/splitter.h"
#include "data/tokenizer/trainer.h"

namespace stoker {
namespace {

constexpr int64_t kDefaultVocab = 8192;
constexpr int64_t kDefaultTokenizerChars = 1'000'000'000;
constexpr int64_t kMostDistinctWordBytes = 16 * kMiB;  // bounds the memory of learning merges

// Thrown to stop reading.
struct SeenEnough {};

// Cuts the text to at most `limit` characters, and returns how many are left.
int64_t keep_characters(std::string& text, int64_t limit) {
  const int64_t all = std::ssize(text) - std::ranges::count_if(text, is_utf8_continuation);
  if (all <= limit) return all;
  int64_t seen = 0;
  const auto is_past = [&](char byte) { return !is_utf8_continuation(byte) && ++seen > limit; };
  text.erase(std::ranges::find_if(text, is_past), text.end());
  return limit;
}

struct WordCounter {
  void run(const std::vector<Passage>& batch) {
    counts = {};
    for (const Passage& passage : batch) {
      words.clear();
      splitter->split(passage.text, words);
      for (const std::string_view word : words) counts.add(word);
    }
  }

  const Splitter* splitter;
  std::vector<std::string_view> words;
  WordCounts counts;
};

}  // namespace

Corpus::Corpus(const PrepareOptions& options, std::vector<Input> inputs,
               std::vector<Input> val_inputs)
    : options_(options), val_inputs_(std::move(val_inputs)), inputs_(std::move(inputs)) {
  note("training text:   {}\nvalidation text: {}", describe(inputs_),
       holds_out() ? "the end of that, held out" : describe(val_inputs_));
}

void Corpus::read_passages(const char* label, std::vector<Input>& inputs, const ReadOptions& how,
                           const Tokenizer* tokenizer, const PassageSink& sink) {
  double total = 0;
  for (const Input& input : inputs) total += static_cast<double>(input.size());
  const bool sized = std::ranges::all_of(inputs, [](const Input& in) { return in.size() >= 0; });
  Progress progress(label);
  PassageCutter cutter(tokenizer, sink);
  int64_t finished = 0;
  for (Input& input : inputs) {
    int64_t shown = -1;
    input.read(
        how,
        [&](std::string_view text, bool ends_document) {
          cutter.add(text, ends_document);
          if (std::exchange(shown, input.bytes_read()) == input.bytes_read()) return;
          const auto done = static_cast<double>(finished + shown);
          progress.update(sized ? done / std::max(total, 1.0) : -1,
                          fmt::format("{:.0f} MB", done / 1e6));
        },
        findings_);
    finished += input.bytes_read();
  }
}

void Corpus::warn_of_findings() const {
  if (!findings_.marker.empty()) {
    note(
        "warning: {0} holds {1}, which is read as ordinary text; if it stands between documents, "
        "give `stoker prepare` --separator '{1}'",
        findings_.marked_input, findings_.marker);
  }
  if (options_.read.separator && findings_.separators == 0) {
    note("warning: no text file holds the --separator; records are never cut");
  }
  if (options_.read.column && !findings_.records) {
    note("warning: --column had no effect, as each file was read as one text; see --format");
  }
}

int64_t worker_threads(const PrepareOptions& options) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  // One thread reads, and it cannot feed many more than this.
  return options.threads.value_or(std::clamp(CPU_COUNT(&cores), 1, 16));
}

void Corpus::read_training(const char* label, const ReadOptions& how, const Tokenizer* tokenizer,
                           const PassageSink& train, const PassageSink& held_out) {
  if (!holds_out()) return read_passages(label, inputs_, how, tokenizer, train);
  HoldOut hold_out(tokenizer, train);
  read_passages(label, inputs_, how, tokenizer,
                [&](Passage passage) { hold_out.add(std::move(passage)); });
  hold_out.finish(held_out);
}

void Corpus::read(const Tokenizer& tokenizer, const PassageSink& train, const PassageSink& val) {
  read_training("tokenizing", options_.read, &tokenizer, train, val);
  read_passages("tokenizing validation text", val_inputs_, options_.read, &tokenizer, val);
  warn_of_findings();
}

Tokenizer Corpus::train_tokenizer() {
  const Splitter splitter({kDefaultSplitPattern}, "the tokenizer");
  WordCounts counts;
  const auto is_full = [&] { return counts.words().bytes() >= kMostDistinctWordBytes; };
  WorkerRing<WordCounter> ring(threads(), {&splitter}, [&](const WordCounter& counter) {
    if (!is_full()) counts.add(counter.counts);
  });

  int64_t left = options_.tokenizer_chars.value_or(kDefaultTokenizerChars);
  int64_t left_in_document = 0;
  const auto count = [&](Passage passage) {
    if (left <= 0 || is_full()) throw SeenEnough();
    if (passage.starts_document) {
      left_in_document =
          options_.tokenizer_document_chars.value_or(std::numeric_limits<int64_t>::max());
    }
    const int64_t characters = keep_characters(passage.text, left_in_document);
    left_in_document -= characters;
    left -= characters;
    ring.add(std::move(passage));
  };
  ReadOptions preview = options_.read;
  preview.preview_folder = options_.out;
  try {
    read_training("counting words", preview, nullptr, count, [](const Passage&) {});
  } catch (const SeenEnough&) {
  }
  ring.finish();

  std::vector<std::string> specials = options_.special_tokens;
  if (specials.empty()) specials = {"<|bos|>"};
  const int64_t vocab = options_.vocab.value_or(kDefaultVocab);
  TokenizerSpec spec = learn_merges(counts, vocab - std::ssize(specials));
  spec.split_patterns = {kDefaultSplitPattern};
  for (const std::string& special : specials) add_special_token(spec, special);
  if (std::ssize(spec.tokens) < vocab && counts.words().size() > 0) {
    note("the text has pairs enough for only {} tokens, not {}", spec.tokens.size(), vocab);
  }
  return Tokenizer(std::move(spec));
}

}  // namespace stoker
