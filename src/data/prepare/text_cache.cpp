#include "data/prepare/text_cache.h"

#include <sys/stat.h>

#include <filesystem>

#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/version.h"
#include "data/manifest.h"
#include "data/prepare/listing.h"
#include "data/prepare/prepare.h"
#include "data/tokenizer/published.h"

namespace stoker {
namespace {

// Empty for a pipe, whose text cannot be told from the last one's.
std::string stamp_of(const std::vector<Input>& inputs) {
  Checksum sum;
  sum.add(version());
  for (const Input& input : inputs) {
    struct stat status{};
    if (stat(input.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
    sum.add(file_name(input.path()));
    for (const int64_t number : {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                                 status.st_ctim.tv_sec, status.st_ctim.tv_nsec}) {
      sum.add_number(number);
    }
  }
  return to_hex(sum.value());
}

std::optional<Dataset> open_if_fresh(const std::string& folder, const std::string& stamp) {
  try {
    const auto manifest = read_manifest(folder);
    if (!manifest || stamp.empty() || manifest->source_stamp != stamp) return std::nullopt;
    Dataset data = Dataset::open(folder);
    if (data.tokenizer) return data;
  } catch (const InputError&) {
  }
  note("the cached tokens in {} are damaged; preparing them again", folder);
  return std::nullopt;
}

std::vector<Input> list_text(const std::vector<std::string>& paths) {
  const QuietLog quiet;  // preparing lists them again
  std::vector<Input> inputs = list_inputs(paths);
  if (!token_files_alone(inputs).empty()) {
    fail_input(
        "{0} holds token ids; give a folder of files with train or val in their names, or make "
        "one with `stoker prepare {0} --out FOLDER`",
        paths[0]);
  }
  return inputs;
}

}  // namespace

Dataset open_text(const std::vector<std::string>& paths, const std::optional<Tokenizer>& tokenizer,
                  std::optional<int64_t> vocab) {
  PrepareOptions options{.inputs = paths, .tokenizer = tokenizer};
  if (!tokenizer) options.vocab = vocab;
  options.source_stamp = stamp_of(list_text(paths));

  Checksum key;
  for (const std::string& path : paths) {
    key.add(std::filesystem::absolute(path).lexically_normal().string());
  }
  key.add(tokenizer ? tokenizer->json() : std::to_string(vocab.value_or(0)));
  if (tokenizer && !tokenizer->published().files.empty()) key.add(tokenizer->published().json());
  const std::string home = join_path(join_path(cache_folder(), "data"), to_hex(key.value()));
  options.out = join_path(home, "tokens");
  try {
    make_folder(home);
  } catch (const InputError& error) {
    fail_input("{}. Set STOKER_CACHE to a folder that can hold the tokens of {}", error.what(),
               paths[0]);
  }
  const FolderLock lock(home, FolderLock::IfBusy::wait);  // ranks and sweeps start together
  if (auto data = open_if_fresh(options.out, options.source_stamp)) return *data;
  std::filesystem::remove_all(options.out);
  prepare(options);
  return Dataset::open(options.out);
}

}  // namespace stoker
