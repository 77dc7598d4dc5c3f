#include <fmt/core.h>

#include <memory>

#include "cli/commands.h"
#include "data/prepare/request.h"

namespace stoker::cli {
namespace {

int run_prepare(const PrepareRequest& request) {
  for (const auto& [name, count] : prepare_as_requested(request).counts()) {
    fmt::print("{}: {}\n", name, count);
  }
  return 0;
}

}  // namespace

void add_prepare(Command root) {
  const auto arguments = std::make_shared<PrepareRequest>();
  PrepareOptions& options = arguments->options;
  Command command = root.subcommand("prepare", "Turn text into a tokenizer and token shards");
  command.option("input", options.inputs,
                 "Text, JSON Lines or CSV (.gz and .zst too), Parquet, Arrow, token ids, folders, "
                 "- for standard input, or "
                 "hf://datasets/OWNER/NAME[/PATTERN]",
                 Need::required);
  command.option("--out", options.out, "The data folder to write", Need::required);
  command.size_option("--vocab", options.vocab, "Train a tokenizer of this many tokens (8192)");
  command.option("--tokenizer", arguments->tokenizer,
                 "Use this tokenizer.json, folder, hub id or `bytes`, and train none");
  command.option("--val", options.val_inputs,
                 "One validation input; may repeat (the last 5% of the text, at most 8 MiB)");
  command.option("--shards", arguments->shards, "Download this many files of a hub data set (all)");
  command.option("--column", options.read.column, "The field or column that holds text (text)");
  command.option("--separator", arguments->separator,
                 "Cut text files into documents at this marker, such as '<|endoftext|>'");
  command.option("--format", arguments->format,
                 "auto, text, jsonl, csv, tsv or raw-tsv; chat for conversations; uint16 or uint32 "
                 "for bare token ids (auto)");
  command.option("--special", options.special_tokens,
                 "A special token of the new tokenizer; may repeat (<|bos|>)");
  command.option("--tokenizer-chars", options.tokenizer_chars,
                 "Train the tokenizer on about this many characters (1e9)");
  command.option("--tokenizer-document-chars", options.tokenizer_document_chars,
                 "Train it on only this many characters of each document (all)");
  command.size_option("--pack", options.packed_context,
                      "Pack documents into rows for this context, dropping what does not fit");
  command.option("--val-tokens", options.val_tokens, "Keep at most this many validation targets");
  command.flag("--lossy-bytes", options.lossy_bytes,
               "Count bits per byte with partial characters as replacement characters");
  command.option("--recipe", arguments->recipe,
                 "autoresearch: that project's tokenizer, packing and byte counting");
  command.option("--shard-tokens", options.shard_tokens, "Tokens in each shard (1e8)");
  command.option("--threads", options.threads, "Worker threads (the cores, up to 16)");
  command.on_run([arguments] { return run_prepare(*arguments); });
}

}  // namespace stoker::cli
