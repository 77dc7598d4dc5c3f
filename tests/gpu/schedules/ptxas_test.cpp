// Compiles the presets' generated kernels, through the user's cache, and reads ptxas's reports.
#include <gmock/gmock.h>

#include <regex>

#include "codegen/nvrtc/compiler.h"
#include "codegen/row_kernel.h"
#include "compile/cost.h"
#include "engine/narrow_keys.h"
#include "gpu/schedules/planned.h"

namespace stoker::testing {
namespace {

struct Kernel {
  Node node;
  std::string report;
};

// For any other, NVRTC stops at PTX and there is no report.
bool is_known(int32_t architecture) {
  static std::map<int32_t, bool> answers;
  const auto [answer, is_new] = answers.try_emplace(architecture);
  if (is_new) answer->second = codegen::check_compiler(architecture).knows_architecture;
  return answer->second;
}

std::vector<Kernel> compiled(const Planned& planned, int32_t architecture) {
  std::vector<codegen::KernelSource> sources;
  std::vector<Kernel> kernels;
  for (const auto& [source, node] : planned.sources()) {
    sources.push_back({describe(node), source, architecture});
    kernels.push_back({node});
  }
  const std::vector<codegen::KernelBinary> binaries = codegen::compile_kernels(sources);
  for (size_t index = 0; index < kernels.size(); ++index)
    kernels[index].report = binaries[index].report;
  EXPECT_FALSE(kernels.empty());
  return kernels;
}

// Over every function in the report.
int64_t total(const std::string& report, const std::string& what) {
  const std::regex pattern("(\\d+) bytes " + what);
  int64_t bytes = 0;
  for (std::sregex_iterator match(report.begin(), report.end(), pattern), end; match != end;
       ++match) {
    bytes += std::stoll((*match)[1]);
  }
  return bytes;
}

// ptxas reports a serialised wgmma as information, with the words "Potential Performance Loss".
bool is_clean(const std::string& report) {
  static const std::regex kComplaint("warning|serialized|performance loss", std::regex::icase);
  return report.find("bytes stack frame") != std::string::npos &&
         total(report, "(stack frame|spill)") == 0 && !std::regex_search(report, kComplaint);
}

class GeneratedKernels : public ::testing::TestWithParam<Preset> {
 protected:
  static void expect_clean(const std::string& card_name) {
    const Planned planned(GetParam().config(), card_name);
    const int32_t architecture = planned.card.architecture;
    if (!is_known(architecture)) GTEST_SKIP() << "this NVRTC is older than the " << card_name;
    for (const auto& [node, report] : compiled(planned, architecture)) {
      EXPECT_TRUE(is_clean(report)) << describe(node) << "\n" << report;
    }
  }
};

TEST_P(GeneratedKernels, AreCleanForSm80) {
  if (GetParam().precision == "fp8") GTEST_SKIP() << "the A100 has no FP8";
  expect_clean("a100");
}

TEST_P(GeneratedKernels, AreCleanForSm90a) { expect_clean("h100"); }
TEST_P(GeneratedKernels, AreCleanForSm120) { expect_clean("rtx 5090"); }

// The most that a block may have on sm_86, sm_89 and sm_120.
TEST_P(GeneratedKernels, FitEveryCardsSharedMemoryWhenPortable) {
  constexpr int64_t kMostBytes = int64_t{99} * 1024;
  const Planned planned(GetParam().config({"train.kernels=portable"}), "h100");
  for (const auto& [node, report] : compiled(planned, is_known(120) ? 120 : 89)) {
    const auto* rows = std::get_if<op::Rows>(&node.op);
    ASSERT_NE(rows, nullptr) << describe(node);
    EXPECT_LE(total(report, "smem") + codegen::plan_rows(rows->body).value().shared_bytes,
              kMostBytes)
        << describe(node);
  }
}

INSTANTIATE_TEST_SUITE_P(Presets, GeneratedKernels, ::testing::ValuesIn(kPresets),
                         ::testing::PrintToStringParamName());

TEST(GeneratedKernelsAroundAttention, AreCleanForNarrowKeysAndWideValues) {
  for (const auto& [size, definition] : {std::pair{"model.head_size=128", &define<NarrowKeys<40>>},
                                         {"model.head_size=256", &define<NarrowKeys<64>>}}) {
    Config config = kPresets.front().config({"model.layers=1", size});
    config.model.definition = definition;
    for (const char* card : {"h100", "a100"}) {
      const Planned planned(config, card);
      for (const auto& [node, report] : compiled(planned, planned.card.architecture)) {
        EXPECT_TRUE(is_clean(report)) << size << " on " << card << ": " << describe(node) << "\n"
                                      << report;
      }
    }
  }
}

}  // namespace
}  // namespace stoker::testing
