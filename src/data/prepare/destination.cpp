#include "data/prepare/destination.h"

#include "core/arithmetic.h"
#include "core/error.h"
#include "data/dataset.h"
#include "data/manifest.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

constexpr int64_t kDefaultShardTokens = 100'000'000;

FolderLock make_and_lock(const std::string& folder) {
  make_folder(folder);
  return {folder, FolderLock::IfBusy::refuse};
}

bool is_our_shard(std::string_view name) {
  const size_t digits = name.find('_') + 1;
  return (name.starts_with("train_") || name.starts_with("val_")) &&
         name.find_first_not_of("0123456789", digits) + 4 == name.size() && name.ends_with(".bin");
}

// Only files that an earlier `prepare` wrote may be replaced.
void check_destination(const PrepareOptions& options) {
  const bool ours = path_exists(join_path(options.out, kManifestName));
  for (const std::string& name : list_folder(options.out)) {
    const std::string path = join_path(options.out, name);
    const bool foreign = name == kTokenizerName
                             ? !ours && (!options.tokenizer ||
                                         read_text_file(path, kGiB) != options.tokenizer->json())
                             : shard_role(name) != ShardRole::none && !(ours && is_our_shard(name));
    if (foreign)
      fail_input("{} was not made by `stoker prepare`; move it or pick another --out", path);
    if (name.ends_with(".partial") && is_our_shard(name.substr(0, name.rfind('.'))))
      remove_file(path);
  }
}

}  // namespace

Destination::Destination(const PrepareOptions& options)
    : options_(options), lock_(make_and_lock(options.out)) {
  check_destination(options);
}

ShardWriter Destination::writer(const char* split, int64_t vocab) const {
  return {join_path(options_.out, split), vocab,
          options_.shard_tokens.value_or(kDefaultShardTokens), options_.read.conversations};
}

// The manifest says "incomplete" for as long as old and new files are mixed.
void Destination::publish(const std::optional<Tokenizer>& tokenizer, ShardWriter& train,
                          ShardWriter& val) const {
  const std::string& out = options_.out;
  std::optional<AtomicFile> tokenizer_file;
  if (tokenizer) tokenizer_file.emplace(join_path(out, kTokenizerName)).write(tokenizer->json());
  Manifest manifest{.packed_context = options_.packed_context.value_or(0),
                    .lossy_bytes = options_.lossy_bytes,
                    .source_stamp = options_.source_stamp};
  write_manifest(out, manifest);
  for (const std::string& name : list_folder(out)) {
    if (is_our_shard(name)) remove_file(join_path(out, name));
  }
  tokenizer ? tokenizer_file->commit() : remove_file(join_path(out, kTokenizerName));
  tokenizer ? tokenizer->save_published(out) : remove_file(join_path(out, kPublishedName));
  for (ShardWriter* shards : {&train, &val}) {
    shards->commit();
    const std::vector<ShardLayout> layouts = find_layouts(shards->paths());
    for (size_t i = 0; i < layouts.size(); ++i) {
      const std::string name = file_name(shards->paths()[i]);
      manifest.shard_tokens[name] = layouts[i].tokens;
      manifest.shard_checksums[name] = shards->checksums()[i];
    }
  }
  manifest.data_hash = data_hash({TokenStream(train.paths()), manifest.packed_context},
                                 {TokenStream(val.paths()), manifest.packed_context});
  manifest.complete = true;
  write_manifest(out, manifest);
}

}  // namespace stoker
