#include "data/shard_file.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>

#include "core/scratch_folder.h"
#include "data/shards.h"

namespace stoker {
namespace {

using ::testing::HasSubstr;
using Ids = std::vector<int32_t>;

constexpr int64_t kBlockTokens = kCheckedBlockBytes / 2;

class ShardInUse : public ::testing::Test {
 protected:
  ShardInUse() : ids(5 * kBlockTokens + 7) {
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i % 1009);
    ShardWriter writer(folder / "train", 1009, 1 << 30);
    writer.write(std::span(ids).first(4 * kBlockTokens + 3));
    writer.write(std::span(ids).subspan(4 * kBlockTokens + 3));
    writer.commit();
    path = writer.paths().at(0);
    checked.checksums[file_name(path)] = writer.checksums().at(0);
  }

  void touch() const {
    std::filesystem::last_write_time(
        path, std::filesystem::last_write_time(path) + std::chrono::seconds(1));
  }

  void overwrite(int64_t token) const {
    std::fstream(path).seekp(kShardHeaderBytes + 2 * token).put('x');
    touch();
  }

  // The error, or nothing when the ids are right.
  std::string read(const TokenStream& tokens, int64_t first, int64_t count) const {
    Ids got(count);
    try {
      tokens.read(first, got);
    } catch (const std::exception& error) {
      return error.what();
    }
    return std::equal(got.begin(), got.end(), ids.begin() + first) ? "" : "wrong ids";
  }

  ScratchFolder folder;
  Ids ids;
  std::string path;
  ShardOptions checked;
};

TEST_F(ShardInUse, DamageIsFoundWhenItsBlockIsFirstRead) {
  overwrite(4 * kBlockTokens);
  const TokenStream tokens({path}, checked);
  EXPECT_EQ(read(tokens, kBlockTokens - 3, 2 * kBlockTokens), "");
  EXPECT_EQ(read(tokens, 5 * kBlockTokens, 7), "");
  EXPECT_THAT(read(tokens, 4 * kBlockTokens - 1, 2), HasSubstr("train_000000.bin is damaged"));
}

TEST_F(ShardInUse, CuttingOrRewritingItIsAnErrorThatNamesIt) {
  const TokenStream streams[] = {TokenStream({path}), TokenStream({path}, checked)};
  for (const TokenStream& tokens : streams) EXPECT_EQ(read(tokens, 0, 9), "");
  overwrite(3);
  for (const TokenStream& tokens : streams) {
    EXPECT_THAT(read(tokens, 0, 9), HasSubstr("train_000000.bin was changed"));
  }
  std::filesystem::resize_file(path, 0);
  for (const TokenStream& tokens : streams) {
    EXPECT_THAT(read(tokens, kBlockTokens, 9), HasSubstr("train_000000.bin was changed"));
  }
}

TEST_F(ShardInUse, ANewDateOrANewFileOfItsNameDoesNoHarm) {
  const TokenStream tokens({path}, checked);
  touch();
  write_file(path, "another");
  EXPECT_EQ(read(tokens, 5, std::ssize(ids) - 5), "");
}

TEST_F(ShardInUse, ThereMayBeMoreShardsThanDescriptors) {
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{64, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  const TokenStream tokens(std::vector(200, path));
  Ids last(1);
  tokens.read(tokens.size() - 1, last);
  setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_EQ(last[0], ids.back());
}

}  // namespace
}  // namespace stoker
