#include <gmock/gmock.h>

#include <map>

#include "compile/cost.h"
#include "engine/frontier.h"
#include "engine/ideas_by_name.h"
#include "engine/narrow_keys.h"
#include "engine/random_models.h"
#include "engine/runs.h"
#include "gpu/engine/lockstep.h"
#include "gpu/engine/on_gpu.h"
#include "runtime/check/rehearsal.h"

namespace stoker::testing {
namespace {

using ::testing::IsEmpty;

enum class Path : uint8_t { bf16, fp8, portable_bf16, portable_fp8, deterministic_fp8 };

std::string name_of(Path path) {
  return std::array{"bf16", "fp8", "portable_bf16", "portable_fp8", "deterministic_fp8"}.at(
      static_cast<size_t>(path));
}

const auto kPaths = ::testing::Values(Path::bf16, Path::fp8, Path::portable_bf16,
                                      Path::portable_fp8, Path::deterministic_fp8);

void expect_no_false_alarm(Device& gpu, const PlanRequest& request) {
  const std::vector<KernelVerdict> verdicts =
      check_kernels(gpu, plan_run(request, gpu.select_kernels(request.kernels())));
  const KernelVerdict worst = std::ranges::max(verdicts, {}, &KernelVerdict::share);
  ASSERT_EQ(verdicts.back().fault, "") << (worst.node ? describe(*worst.node) : "");
  std::printf("start-up check: %zu kernels; at most %.2f of what is allowed, in %s\n",
              verdicts.size(), worst.share, describe(worst.node.value()).c_str());
}

template <typename Case>
class EachKernel : public OnGpu, public ::testing::WithParamInterface<std::tuple<Case, Path>> {
 protected:
  void expect_as_on_the_cpu(PlanRequest request) {
    const Path path = std::get<1>(this->GetParam());
    request.fp8 = path != Path::bf16 && path != Path::portable_bf16;
    request.portable = path == Path::portable_bf16 || path == Path::portable_fp8;
    request.deterministic = path == Path::deterministic_fp8;
    if (request.fp8 && !gpu->card()->has_fp8()) GTEST_SKIP() << "this card has no FP8";
    EXPECT_THAT(faults_in_lockstep(*gpu, request), IsEmpty());
    expect_no_false_alarm(*gpu, request);
  }
};

using Family = EachKernel<std::string>;

TEST_P(Family, AtSizesThatDivideNoTile) {
  PlanRequest request = small_request(std::get<0>(GetParam()), 204);
  request.model.width = 336;
  expect_as_on_the_cpu(request);
}

// More tiles than the card has multiprocessors, so that each block takes several.
TEST_P(Family, WithWholeTilesAndWideHeads) {
  PlanRequest request = small_request(std::get<0>(GetParam()), 512);
  request.model.layers = 2;
  request.model.width = request.model.hidden = 512;
  request.model.head_size = 128;
  request.step_sequences = 20;
  expect_as_on_the_cpu(request);
}

TEST_P(Family, WithWideHeadsAndARaggedLength) {
  PlanRequest request = small_request(std::get<0>(GetParam()), 204);
  request.model.layers = 2;
  request.model.width = 1168;
  request.model.head_size = 128;
  expect_as_on_the_cpu(request);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Family,
                         ::testing::Combine(::testing::ValuesIn(kSmallModels), kPaths),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + name_of(std::get<1>(info.param));
                         });

using Frontier = EachKernel<int>;

// With two passes the tables' slots are merged. Few ids give long matches, and few rows long runs.
TEST_P(Frontier, IsRight) {
  PlanRequest request =
      small_frontier({"model.width=256", "model.head_size=128", "model.context=256",
                      "model.vocab=7", "model.match=40", "model.ngram_rows=500"});
  request.micro_batch = request.step_sequences / std::get<0>(GetParam());
  expect_as_on_the_cpu(request);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Frontier, ::testing::Combine(::testing::Values(1, 2), kPaths),
                         [](const auto& info) {
                           return "passes" + std::to_string(std::get<0>(info.param)) + "_" +
                                  name_of(std::get<1>(info.param));
                         });

using HeadSizes = EachKernel<std::pair<int, int>>;  // of q and k, and of v

TEST_P(HeadSizes, AreRight) {
  const auto [key_size, head_size] = std::get<0>(GetParam());
  PlanRequest request = small_request("autoresearch", 204);
  request.model.layers = 2;
  request.model.width = 256;
  request.model.heads = 4;
  request.model.kv_heads = 2;
  request.model.head_size = head_size;
  const std::map<int, ModelDefinition> models{
      {12, define<NarrowKeys<12>>}, {40, define<NarrowKeys<40>>}, {64, define<NarrowKeys<64>>}};
  if (key_size != head_size) request.model.definition = models.at(key_size);
  expect_as_on_the_cpu(request);
}

INSTANTIATE_TEST_SUITE_P(
    Kernels, HeadSizes,
    ::testing::Combine(::testing::Values(std::pair{12, 64}, std::pair{40, 96}, std::pair{64, 128},
                                         std::pair{64, 256}, std::pair{256, 256}, std::pair{32, 32},
                                         std::pair{64, 64}, std::pair{96, 96}),
                       kPaths),
    [](const auto& info) {
      const auto sizes = std::get<0>(info.param);
      return "qk" + std::to_string(sizes.first) + "_v" + std::to_string(sizes.second) + "_" +
             name_of(std::get<1>(info.param));
    });

using RandomProgram = EachKernel<int>;

TEST_P(RandomProgram, IsRight) {
  expect_as_on_the_cpu(random_request(std::get<0>(GetParam()), true));
}

INSTANTIATE_TEST_SUITE_P(Kernels, RandomProgram,
                         ::testing::Combine(::testing::Range(0, 16), kPaths), [](const auto& info) {
                           return "seed" + std::to_string(std::get<0>(info.param)) + "_" +
                                  name_of(std::get<1>(info.param));
                         });

using Idea = EachKernel<std::string>;

TEST_P(Idea, IsRight) {
  PlanRequest request = small_request("autoresearch", 256);
  request.model.layers = 4;
  request.model.width = 256;
  request.model.head_size = 128;
  apply_idea(std::get<0>(GetParam()), request.model, *request.optim);
  expect_as_on_the_cpu(request);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Idea, ::testing::Combine(::testing::ValuesIn(kIdeas), kPaths),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + name_of(std::get<1>(info.param));
                         });

}  // namespace
}  // namespace stoker::testing
