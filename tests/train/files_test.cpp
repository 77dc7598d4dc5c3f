#include <gmock/gmock.h>

#include "config/settings.h"
#include "core/random.h"
#include "core/scratch_folder.h"
#include "formats/safetensors.h"
#include "report/metrics_file.h"
#include "train/checkpoint.h"

namespace stoker {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string with_length(const std::string& header, uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

std::string refusal(const std::string& file) {
  return error_of([&] { parse_safetensors(file, "file"); });
}

std::string one_tensor(const std::string& entry) {
  const std::string header = R"({"a": {)" + entry + "}}";
  return with_length(header, header.size()) + "12345678";
}

std::string sealed_file(const Metadata& metadata) {
  const ScratchFolder folder;
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  const auto source = [&](size_t index) { return std::span(values).first(index == 0 ? 6 : 1); };
  write_safetensors(folder / "a", {{"matrix", {2, 3}}, {"one \"é\"", {1}}}, source, metadata,
                    Seal::checksum);
  return read_file(folder / "a", 1 << 20);
}

TEST(Safetensors, WhatIsWrittenReadsBack) {
  const Metadata metadata = {{"note", "two\nlines"}};
  const std::string file = sealed_file(metadata);
  const SafetensorsIndex index = parse_safetensors(file, "file");
  EXPECT_EQ(index.metadata, metadata);
  EXPECT_THAT(index.tensors.at("matrix").shape, ElementsAre(2, 3));
  EXPECT_THAT(to_floats(index.tensors.at("matrix"), ""), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(to_floats(index.tensors.at("one \"é\""), ""), ElementsAre(1));
}

TEST(Safetensors, TheSealCoversEveryByte) {
  const std::string file = sealed_file({});
  EXPECT_TRUE(seal_is_intact(file));
  for (size_t i = 0; i < file.size(); ++i) {
    std::string flipped = file;
    flipped[i] ^= 1;
    EXPECT_FALSE(seal_is_intact(flipped)) << i;
    EXPECT_FALSE(seal_is_intact(file.substr(0, i))) << i;
    EXPECT_NE(refusal(file.substr(0, i)), "") << i;
  }
}

TEST(Safetensors, AHeaderIsNotTrusted) {
  EXPECT_EQ(refusal(one_tensor(R"("dtype": "F32", "shape": [2], "data_offsets": [0, 8])")), "");
  EXPECT_THAT(refusal(with_length("{}", ~uint64_t{0})), HasSubstr("over the limit"));
  EXPECT_THAT(refusal(with_length("{\"a\":" + std::string(995, '['), 1000)), HasSubstr("deep"));
  for (const std::string rest : {
           R"([4611686018427387906], "data_offsets": [0, 8])",  // times 4, it wraps round to 8
           R"([-2, -1], "data_offsets": [0, 8])",
           R"([2], "data_offsets": [-4, 4])",
           R"([2], "data_offsets": [4, 12])",
           R"([2.0], "data_offsets": [0, 8])",
           R"([1000000000000], "data_offsets": [0, 4000000000000])",
       }) {
    EXPECT_THAT(refusal(one_tensor(R"("dtype": "F32", "shape": )" + rest)), HasSubstr("file: a"));
  }
}

TEST(Safetensors, ADamagedHeaderNeverPointsOutsideTheFile) {
  const std::string whole = sealed_file({});
  Random random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string file = whole;
    file[random.below(std::ssize(file))] = "0123456789-,[]{}\""[random.below(17)];
    if (!refusal(file).empty()) continue;
    for (const auto& [name, tensor] : parse_safetensors(file, "file").tensors) {
      EXPECT_LE(tensor.bytes.data() + tensor.bytes.size(), file.data() + file.size());
    }
  }
}

TEST(Checkpoint, ANewerVersionIsRefusedAndNotTakenForDamage) {
  const std::string file = sealed_file({{"stoker.checkpoint", R"({"version": 2})"}});
  EXPECT_THAT(error_of([&] { Checkpoint::parse(file, "file"); }), HasSubstr("version 2"));
}

TEST(Checkpoint, AResumeKeepsWhatFastestTook) {
  const auto kept = [](Precision before, const char* tensor, FastestChoice now = {}) {
    Config config = Settings::from_arguments({"autoresearch"}).resolve();
    config.train.precision = before;
    Metadata metadata = Provenance{"model", "data"}.metadata();
    metadata["stoker.config"] = to_toml(config);
    metadata["stoker.checkpoint"] = R"({"version": 1, "step": 1, "skipped_steps": 0,
        "training_seconds": 1, "total_seconds": 1, "device": "L40S", "micro_batch": 1,
        "recompute": "none"})";
    const ScratchFolder folder;
    const std::vector<float> values = {1, 0};
    write_safetensors(
        folder / "file", std::vector<TensorShape>{{tensor, {2}}},
        [&](size_t) { return std::span<const float>(values); }, metadata, Seal::checksum);
    return Checkpoint::open(folder / "file").value().fastest_on_resume({.fastest = now});
  };
  EXPECT_EQ(kept(Precision::fastest, "fp8_scale.head.input"), FastestChoice::fp8);
  EXPECT_EQ(kept(Precision::fastest, "head"), FastestChoice::bf16);
  EXPECT_EQ(kept(Precision::fastest, "head", FastestChoice::fp8), FastestChoice::fp8);
  EXPECT_EQ(kept(Precision::bf16, "head"), FastestChoice::automatic);  // it has made no choice yet
}

TEST(Metrics, AResumeKeepsOnlyWhatItWillNotRepeat) {
  const std::string kept = R"({"step": 0, "val_loss": 9}
{"step": 1, "loss": 8}
{"step": 2, "loss": 7}
)";
  const std::string repeated = R"({"step": 2, "val_loss": 7}
{"step": 3, "loss": 6}
)";
  EXPECT_EQ(metrics_up_to(kept + repeated + R"({"step": 1, "lo)", 2), kept);
  EXPECT_EQ(metrics_up_to(std::string(3, '\0') + "\n" + kept, 2), kept);
  EXPECT_EQ(metrics_up_to(kept, 0), "");
}

}  // namespace
}  // namespace stoker
