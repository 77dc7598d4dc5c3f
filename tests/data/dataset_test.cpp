#include "data/dataset.h"

#include <gmock/gmock.h>

#include <array>

#include "core/scratch_folder.h"
#include "data/manifest.h"
#include "data/prepare/packer.h"
#include "data/prepare/prepare.h"

namespace stoker {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Ids = std::vector<int32_t>;

Ids ids_of(const Split& split) {
  Ids ids(split.tokens.size());
  split.tokens.read(0, ids);
  return ids;
}

int64_t counted_bytes(const Dataset& data) {
  int64_t bytes = 0;
  for (const int32_t id : ids_of(data.val)) bytes += data.token_bytes.at(id);
  return bytes;
}

class Data : public ::testing::Test {
 protected:
  Data() { setenv("STOKER_CACHE", (folder / "cache").c_str(), 1); }

  Dataset prepared(const std::string& text, PrepareOptions options) {
    write_file(source, text);
    options.inputs = options.val_inputs = {source};
    options.out = out;
    prepare(options);
    return Dataset::open(out);
  }

  std::string cached_text() {
    const Dataset data = Dataset::open(source);
    return data.tokenizer->decode(ids_of(data.train)) + data.tokenizer->decode(ids_of(data.val));
  }

  ScratchFolder folder;
  std::string source = folder / "a.txt";
  std::string out = folder / "out";
};

TEST_F(Data, TokenLengthsSumToTheBytesOfTheText) {
  const std::string text = "😀 你好，世界 <|bos|> 😀😁 naïve";
  for (const int64_t vocab : {257, 260, 270}) {
    EXPECT_EQ(counted_bytes(prepared(text, {.vocab = vocab})), std::ssize(text));
  }
}

TEST_F(Data, LossyCountingGivesThreeBytesToEachBrokenCharacter) {
  // One merge joins the emoji's bytes 80 and 80, which leaves F0, 9F, and the pair: 3 + 3 + 6.
  EXPECT_EQ(counted_bytes(prepared("🀀", {.vocab = 258, .lossy_bytes = true})), 12);
  EXPECT_EQ(counted_bytes(prepared("aé", {.tokenizer = Tokenizer::bytes(), .lossy_bytes = true})),
            7);
}

TEST_F(Data, AMissingOrUnfinishedFolderIsNamed) {
  prepared("some text here", {.tokenizer = Tokenizer::bytes(), .shard_tokens = 4});
  remove_file(join_path(out, "train_000001.bin"));
  EXPECT_THAT(error_of([&] { Dataset::open(out); }), HasSubstr("train_000001.bin is missing"));
  write_manifest(out, {});
  EXPECT_THAT(error_of([&] { Dataset::open(out); }), HasSubstr("did not finish"));
  EXPECT_THAT(error_of([&] { Dataset::open_shards(out + "/x*.bin", ""); }), HasSubstr("x*.bin"));
}

TEST_F(Data, TheHashFollowsTheTokens) {
  const auto hash = [&](const char* text) {
    return prepared(text, {.tokenizer = Tokenizer::bytes()}).hash;
  };
  EXPECT_NE(hash("one"), hash("two"));
  const std::string in_folder = hash("one");
  EXPECT_EQ(in_folder, Dataset::open_shards(out + "/train*", out + "/val*").hash);
}

// The shards are sparse files, so their size costs nothing.
TEST_F(Data, TheHashSeesAByteOfSmallDataAndAStretchOfLarge) {
  const auto hash = [&](uint32_t tokens, int64_t offset, const std::string& damage) {
    const std::string path = folder / "train.bin";
    const std::array<uint32_t, 3> header = {20240520, 1, tokens};
    AtomicFile file(path);
    file.write(header.data(), sizeof(header));
    file.write_at(kShardHeaderBytes + offset, damage.data(), std::ssize(damage));
    file.commit();
    std::filesystem::resize_file(path, kShardHeaderBytes + int64_t{2} * tokens);
    return TokenStream({path}).hash();
  };
  EXPECT_NE(hash(20'000'000, 0, ""), hash(20'000'000, 12'345'678, "x"));
  const uint64_t sound = hash(200'000'000, 0, "");
  EXPECT_NE(sound, hash(200'000'000, 123'456'789, std::string(400'000'000 / 4096, 'x')));
  EXPECT_NE(sound, hash(200'000'000, 399'999'999, "x"));
}

TEST_F(Data, TheCacheIsReusedUnlessStaleOrDamaged) {
  write_file(source, "the first of two texts");
  EXPECT_EQ(cached_text(), "<|bos|>the first of two texts");
  const std::string shard = expand_pattern(folder / "cache/data/*/tokens/train*").at(0);
  const auto written = std::filesystem::last_write_time(shard);
  cached_text();
  EXPECT_TRUE(written == std::filesystem::last_write_time(shard));

  write_file(source, "the other of two texts");
  EXPECT_EQ(cached_text(), "<|bos|>the other of two texts");

  std::string bytes = read_file(shard, 4096);
  bytes.at(kShardHeaderBytes) ^= 1;
  for (const std::string& damaged : {bytes, bytes.substr(0, 1025)}) {
    write_file(shard, damaged);
    EXPECT_EQ(cached_text(), "<|bos|>the other of two texts");
  }
}

TEST(ShardRole, TheLaterWordDecides) {
  EXPECT_EQ(shard_role("medieval_train_1.bin"), ShardRole::train);
  EXPECT_EQ(shard_role("PRETRAIN_VAL.BIN"), ShardRole::val);
  EXPECT_EQ(shard_role("train.bin.partial"), ShardRole::none);
  EXPECT_EQ(shard_role("train_medieval.bin"), ShardRole::train);
  EXPECT_EQ(shard_role("val_restraint.npy"), ShardRole::val);
  EXPECT_EQ(shard_role("pretrain_test.bin"), ShardRole::none);
}

TEST(Packer, TakesTheLongestThatFitsAndElseCutsTheShortest) {
  std::vector<Ids> rows;
  BestFitPacker packer(6, [&](auto row) { rows.emplace_back(row.begin(), row.end()); });
  int32_t document = 0;
  for (const int length : {2, 9, 4, 4, 7, 3, 5}) packer.add(Ids(length, ++document), true);
  packer.finish();
  EXPECT_THAT(rows, ElementsAre(Ids{7, 7, 7, 7, 7, 1}, Ids{3, 3, 3, 3, 6, 6}, Ids{4, 4, 4, 4, 5, 5},
                                Ids{2, 2, 2, 2, 2, 2}));
}

}  // namespace
}  // namespace stoker
