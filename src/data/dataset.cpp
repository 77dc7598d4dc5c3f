#include "data/dataset.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "data/manifest.h"
#include "data/mixed_dataset.h"
#include "data/named_shards.h"
#include "data/prepare/text_cache.h"

namespace stoker {
namespace {

// Opening checks shards for this long, whatever their size and the disk's speed.
constexpr std::chrono::milliseconds kCheckingTime{600};

Dataset checked(TokenStream train, TokenStream val, int64_t packed_context) {
  Dataset data{{std::move(train), packed_context}, {std::move(val), packed_context}};
  data.hash = data_hash(data.train, data.val);
  const auto deadline = std::chrono::steady_clock::now() + kCheckingTime;
  data.val.tokens.look_for_damage(deadline);
  data.train.tokens.look_for_damage(deadline);
  if (data.val.tokens.size() == 1) data.val = {};  // it has nothing to predict
  return data;
}

std::vector<std::string> files_ending(std::string_view extension, const std::string& folder) {
  std::vector<std::string> paths;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.') || !lower_case(name).ends_with(extension)) continue;
    paths.push_back(join_path(folder, name));
  }
  return paths;
}

bool any_has_role(const std::vector<std::string>& paths) {
  return std::ranges::any_of(paths, [](const std::string& path) {
    const ShardRole role = shard_role(file_name(path));
    return role == ShardRole::train || role == ShardRole::val;
  });
}

// A folder that has both kinds holds the same tokens twice, or arrays of something else.
SplitPaths shards_in(const std::string& folder) {
  std::vector<std::string> paths = files_ending(".bin", folder);
  const std::vector<std::string> arrays = files_ending(".npy", folder);
  if (!any_has_role(paths)) {
    paths.insert(paths.end(), arrays.begin(), arrays.end());
  } else if (any_has_role(arrays)) {
    note("skipping the .npy files in {}, as it has .bin shards", folder);
  }
  SplitPaths shards = sort_into_splits(paths);
  std::erase_if(shards.neither, [](const std::string& path) { return !is_token_file(path); });
  if (!shards.neither.empty()) {
    note(
        "warning: skipping {} file(s) of tokens with neither train nor val in the name, such as {}",
        shards.neither.size(), shards.neither[0]);
  }
  return shards;
}

void check_against(const Manifest& manifest, const std::string& folder, const SplitPaths& shards) {
  if (!manifest.complete) {
    fail_input("{} is incomplete: `stoker prepare` did not finish; run it again", folder);
  }
  const auto fail = [&](const std::string& path, const char* fault) {
    fail_input("{} {}, or delete {} to use the shards as they are", path, fault,
               join_path(folder, kManifestName));
  };
  for (const auto& [name, tokens] : manifest.shard_tokens) {
    const std::string path = join_path(folder, name);
    if (!path_exists(path)) fail(path, "is missing; prepare the data again");
    if (find_layouts({path})[0].tokens != tokens) {
      fail(path, "has changed size since it was prepared; prepare the data again");
    }
  }
  for (const auto* paths : {&shards.train, &shards.val}) {
    for (const std::string& path : *paths) {
      if (manifest.shard_tokens.contains(file_name(path))) continue;
      fail(path, "was not prepared with the other shards; move it away");
    }
  }
}

Dataset open_folder(const std::string& folder) {
  const std::optional<Manifest> found = read_manifest(folder);
  const Manifest manifest = found.value_or(Manifest{});
  const SplitPaths shards = shards_in(folder);
  if (found) check_against(manifest, folder, shards);
  const ShardOptions options{.checksums = manifest.shard_checksums};
  Dataset data = checked(TokenStream(shards.train, options), TokenStream(shards.val, options),
                         manifest.packed_context);
  if (found && data.hash != manifest.data_hash) {
    fail_input(
        "a shard in {} is damaged, as the tokens no longer have the hash in {}; copy or prepare "
        "the data again. If you changed them on purpose, delete that file",
        folder, kManifestName);
  }
  if (const std::string path = join_path(folder, kTokenizerName); path_exists(path)) {
    data.tokenizer = Tokenizer::from_folder(folder);
    data.token_bytes = data.tokenizer->byte_lengths();
    for (int32_t id = 0; manifest.lossy_bytes && id < data.tokenizer->vocab_size(); ++id) {
      if (data.tokenizer->is_special(id)) continue;
      data.token_bytes[id] = static_cast<int32_t>(repair_utf8(data.tokenizer->token(id)).size());
    }
  } else if (path_exists(join_path(folder, "meta.pkl"))) {
    note("{} is not read, as loading a pickle can run code; model.vocab sets the vocabulary",
         join_path(folder, "meta.pkl"));
  }
  return data;
}

}  // namespace

Split Split::source(size_t index) const {
  const Mixture::Source& source = mixture->sources.at(index);
  return {tokens.part(source.first, source.tokens), packed_context};
}

std::string only_match(const std::string& pattern) {
  const std::vector<std::string> matches = expand_pattern(pattern);
  return matches.size() == 1 ? matches[0] : pattern;
}

bool is_data_folder(const std::string& path) {
  return is_folder(path) &&
         (path_exists(join_path(path, kManifestName)) || any_has_role(files_ending(".bin", path)) ||
          any_has_role(files_ending(".npy", path)));
}

std::string data_hash(const Split& train, const Split& val) {
  Checksum sum;
  for (const Split* split : {&train, &val}) {
    sum.add_number(split->tokens.hash());
    sum.add_number(split->packed_context);
  }
  return to_hex(sum.value());
}

Dataset Dataset::open(const std::string& path, const std::optional<Tokenizer>& text_tokenizer,
                      std::optional<int64_t> text_vocab) {
  const std::string only = only_match(path);
  if (const auto plan = find_mixture_plan(only))
    return open_mixture(*plan, text_tokenizer, text_vocab);
  if (is_data_folder(only)) return open_folder(only);
  if (shard_role(file_name(only)) != ShardRole::none && is_regular_file(only)) {
    fail_input("{} is one shard; give its folder, {}", only, parent_folder(only));
  }
  return open_text({path}, text_tokenizer, text_vocab);
}

Dataset Dataset::open_shards(const std::string& train_pattern, const std::string& val_pattern) {
  const auto open_matches = [](const std::string& pattern) {
    std::vector<std::string> paths = expand_pattern(pattern);
    if (paths.empty() && !pattern.empty())
      fail_input("no shard matches {}; check the path", pattern);
    return open_named_shards(paths);
  };
  TokenStream train = open_matches(train_pattern);
  return checked(std::move(train), open_matches(val_pattern), 0);
}

void Dataset::limit_ids(int64_t vocab) {
  for (Split* split : {&train, &val}) {
    split->tokens.limit_ids(vocab);
    // The check at once covers a stream's start, so each source gets its own.
    for (size_t i = 1; split->mixture && i < split->mixture->sources.size(); ++i) {
      split->source(i).tokens.limit_ids(vocab);
    }
  }
}

}  // namespace stoker
