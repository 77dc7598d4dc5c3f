// Every attention kernel in the build meets the same tests.
//   one kernel:          --gtest_filter='*/hopper*'
//   compute-sanitizer:   --gtest_filter='*Small*'
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <ostream>
#include <vector>

#include "core/arithmetic.h"
#include "core/random.h"
#include "kernels/attention_kernels.h"
#include "kernels/attention_problem.h"
#include "kernels/attention_reference.h"
#include "kernels/attention_timing.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kNoWindow = int64_t{1} << 40;

std::string describe(const AttentionShape& s, const AttentionProblemOptions& options) {
  return fmt::format("batch {} length {} heads {}/{} size {}/{} window {} documents {}{}{}",
                     s.batch, s.length, s.heads, s.kv_heads, s.query_size(), s.head_size, s.window,
                     options.mean_document_length, options.deterministic ? " deterministic" : "",
                     options.packed ? "" : " head-major");
}

struct HeadSizes {
  int64_t values = 0;
  int64_t keys = 0;  // where they are narrower
};

// A kernel, and a family of the head sizes that it takes.
struct Subject {
  const char* name;
  const AttentionKernel* kernel;
  std::vector<HeadSizes> usual_sizes;  // the costly tests take only these, or the last of them
  std::vector<HeadSizes> other_sizes;
};

void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class Attention : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess) {
      GTEST_SKIP() << "no GPU";
    }
    if (major < 8 || (is("hopper") && major != 9)) GTEST_SKIP() << "not for this card";
  }

  static const AttentionKernel& kernel() { return *GetParam().kernel; }
  static bool is(std::string_view name) { return kernel().name == name; }
  static const std::vector<HeadSizes>& usual_sizes() { return GetParam().usual_sizes; }

  static std::vector<HeadSizes> all_sizes() {
    std::vector<HeadSizes> sizes = usual_sizes();
    sizes.insert(sizes.end(), GetParam().other_sizes.begin(), GetParam().other_sizes.end());
    return sizes;
  }

  static void expect_right(const AttentionShape& shape,
                           const AttentionProblemOptions& options = {}) {
    SCOPED_TRACE(describe(shape, options));
    ASSERT_STREQ(kernel().unsupported(shape), nullptr);
    const AttentionProblem problem(kernel(), shape, options);
    problem.run();
    expect_no_faults(judge_attention(problem.arguments()));
  }

  static void expect_no_faults(const AttentionVerdict& verdict) {
    EXPECT_TRUE(verdict.faults.empty()) << verdict.faults;
  }
};

TEST_P(Attention, SmallShapesAreRight) {
  for (const auto& [size, key_size] : all_sizes()) {
    expect_right({1, 128, 1, 1, size, kNoWindow, key_size});
    expect_right({2, 331, 2, 1, size, 150, key_size});
    expect_right({1, 267, 2, 2, size, kNoWindow, key_size},
                 {.deterministic = true, .mean_document_length = 90});
  }
}

TEST_P(Attention, AnyLengthIsRight) {
  for (const auto& [size, key_size] : all_sizes()) {
    for (const int64_t length : {1, 2, 63, 64, 65, 127, 129, 192, 257, 704, 1025}) {
      // The largest error of a few rows would be a poor guide to what rounding can do.
      const int64_t batch = std::max<int64_t>(3, 189 / length);
      expect_right({batch, length, 3, 3, size, length, key_size});
    }
  }
}

TEST_P(Attention, AnyWindowIsRightWithGroupedHeads) {
  for (const auto& [size, key_size] : all_sizes()) {
    for (const int64_t window : {0, 1, 17, 63, 64, 127, 128, 129, 300, 598, 599, 5000}) {
      expect_right({2, 600, 6, 2, size, window, key_size});
    }
  }
}

TEST_P(Attention, DocumentsDoNotSeeEachOther) {
  for (const auto& [size, key_size] : all_sizes()) {
    for (const int64_t mean_length : {1, 5, 100, 600}) {
      expect_right({3, 901, 4, 2, size, kNoWindow, key_size},
                   {.mean_document_length = mean_length});
      expect_right({3, 901, 4, 2, size, 200, key_size}, {.mean_document_length = mean_length});
    }
  }
}

TEST_P(Attention, RandomShapesAreRight) {
  Random random(7, "attention shapes");
  const std::vector<HeadSizes> sizes = all_sizes();
  for (uint64_t round = 0; round < 40; ++round) {
    const int64_t kv_heads = 1 + random.below(4);
    const int64_t length = 1 + random.below(1500);
    const auto [size, key_size] = sizes[round % sizes.size()];
    expect_right({1 + random.below(5), length, kv_heads * (1 + random.below(5)), kv_heads, size,
                  random.below(2 * length), key_size},
                 {.deterministic = random.below(2) == 0,
                  .mean_document_length = random.below(3) == 0 ? 1 + random.below(length) : 0,
                  .packed = random.below(2) == 0,
                  .seed = round});
  }
}

TEST_P(Attention, MoreTilesThanMultiprocessorsAreRight) {
  for (const auto& [size, key_size] : usual_sizes()) {
    expect_right({9, 2048, 4, 4, size, 1024, key_size});
    expect_right({5, 2048, 6, 3, size, kNoWindow, key_size}, {.deterministic = true});
    expect_right({70000, 3, 1, 1, size, kNoWindow, key_size});
  }
}

TEST_P(Attention, VeryNegativeScoresGiveFiniteGradients) {
  for (const auto& [size, key_size] : all_sizes()) {
    for (const int64_t length : {1, 63, 65, 192, 704}) {
      const AttentionShape shape = {2, length, 4, 2, size, kNoWindow, key_size};
      SCOPED_TRACE(describe(shape, {}));
      const AttentionProblem problem(kernel(), shape);
      problem.redraw_with_scores_near(-120);
      problem.run();
      expect_no_faults(judge_attention(problem.arguments()));
    }
  }
}

TEST_P(Attention, TheFutureChangesNoBitOfThePast) {
  for (const auto& [size, key_size] : all_sizes()) {
    for (const int64_t edge : {1, 64, 128, 200, 256}) {
      const AttentionProblem problem(kernel(), {1, 400, 2, 1, size, kNoWindow, key_size});
      problem.forward();
      const std::vector<uint16_t> before = problem.output_bits();
      problem.redraw_from(edge, 99);
      problem.forward();
      const auto changed = std::ranges::mismatch(before, problem.output_bits()).in1;
      EXPECT_EQ((changed - before.begin()) / (2 * size), edge) << "head size " << size;
    }
  }
}

TEST_P(Attention, DeterministicBackwardRepeatsEveryBit) {
  for (const auto& [size, key_size] : all_sizes()) {
    // The second has so many sequences that hopper's sums of dQ each serve several.
    for (const AttentionShape& shape :
         {AttentionShape{3, 1500, 4, 2, size, 1100, key_size},
          AttentionShape{200, 260, 2, 1, size, kNoWindow, key_size}}) {
      SCOPED_TRACE(describe(shape, {.deterministic = true}));
      const AttentionProblem problem(kernel(), shape, {.deterministic = true});
      problem.run();
      const std::vector<uint16_t> first = problem.gradient_bits();
      for (int repeat = 0; repeat < 3; ++repeat) {
        problem.run();
        EXPECT_TRUE(problem.gradient_bits() == first);
      }
      expect_no_faults(judge_attention(problem.arguments()));
    }
  }
}

TEST_P(Attention, AUsedWorkspaceDoesNoHarm) {
  const auto [size, key_size] = usual_sizes().back();
  const AttentionProblem problem(kernel(), {2, 700, 4, 2, size, 300, key_size});
  problem.run();
  problem.redraw_from(0, 5);
  problem.run();
  expect_no_faults(judge_attention(problem.arguments()));
}

TEST_P(Attention, MemoryIsLinearInTheLength) {
  const auto [size, key_size] = usual_sizes().back();
  for (const bool deterministic : {false, true}) {
    EXPECT_LE(
        kernel().workspace_bytes({1, 16384, 8, 2, size, kNoWindow, key_size}, deterministic),
        4 * kernel().workspace_bytes({1, 4096, 8, 2, size, kNoWindow, key_size}, deterministic));
  }
}

TEST_P(Attention, OffsetsPast2To31AreRight) {
  const auto [size, key_size] = usual_sizes().back();
  const AttentionShape shape = {8200, 256, 1024 / size, 1, size, kNoWindow, key_size};
  ASSERT_GT((shape.batch - 1) * shape.length * shape.heads * shape.head_size, int64_t{1} << 31);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading free memory");
  if (free < 36 * kGiB) GTEST_SKIP() << "needs 36 GiB";
  const AttentionProblem problem(kernel(), shape);
  problem.run();

  AttentionBackward last = problem.arguments();
  AttentionForward& f = last.forward;
  for (HeadTensor* t : {&f.q, &f.k, &f.v, &f.out, &last.d_out, &last.d_q, &last.d_k, &last.d_v}) {
    t->data = static_cast<uint16_t*>(t->data) + (shape.batch - 1) * t->batch_stride;
  }
  f.log_sum_exp += (shape.batch - 1) * shape.heads * shape.length;
  f.shape.batch = 1;
  expect_no_faults(judge_attention(last));
}

TEST_P(Attention, TheJudgeNoticesAWindowThatIsOffByOne) {
  const auto [size, key_size] = usual_sizes().front();
  const AttentionProblem problem(kernel(), {1, 300, 2, 2, size, 128, key_size});
  problem.run();
  for (const int64_t window : {127, 129}) {
    AttentionBackward claimed = problem.arguments();
    claimed.forward.shape.window = window;
    const std::string faults = judge_attention(claimed).faults;
    for (const char* tensor : {"out:", "d_q:", "d_k:", "d_v:", "log_sum_exp:"}) {
      EXPECT_NE(faults.find(tensor), std::string::npos) << tensor << " window " << window;
    }
  }
}

// cuDNN compiles a plan for each shape, which takes about a second, so it meets a shorter list.
std::vector<Subject> own_kernels() {
  std::vector<Subject> subjects = {
      {"portable", &portable_attention(), {{64}, {128}}, {{32}, {80}, {96}, {256}}}};
  if (const AttentionKernel* hopper = find_attention_kernel("hopper")) {
    subjects.push_back({"hopper", hopper, {{64}, {128}}, {{24}, {80}, {96}, {120}}});
    subjects.push_back({"hopper_narrow_keys",
                        hopper,
                        {{128, 96}, {128, 64}},
                        {{64, 24}, {72, 40}, {96, 80}, {120, 72}, {128, 104}}});
    subjects.push_back(
        {"hopper_wide", hopper, {{192}, {256}}, {{136}, {200}, {160, 96}, {256, 56}}});
  }
  return subjects;
}

std::vector<Subject> all_kernels() {
  std::vector<Subject> subjects;
  for (const AttentionKernel* kernel : attention_kernels()) {
    subjects.push_back({kernel->name, kernel, {}, {}});
  }
  return subjects;
}

std::string subject_name(const testing::TestParamInfo<Subject>& info) { return info.param.name; }

INSTANTIATE_TEST_SUITE_P(Kernels, Attention, testing::ValuesIn(own_kernels()), subject_name);

class AnyAttention : public Attention {};

TEST_P(AnyAttention, CausalAttentionIsRight) {
  expect_right({3, 704, 3, 3, 64, kNoWindow});
  expect_right({2, 65, 4, 2, 128, 65}, {.packed = false});
}

TEST_P(AnyAttention, WindowsAreRight) {
  for (const int64_t window : {0, 1, 17}) expect_right({2, 192, 6, 2, 128, window});
}

TEST_P(AnyAttention, FullSizeGqaWindowIsRightInUnder8GiB) {
  const AttentionProblem problem(kernel(), kAttentionWorkloads[4].shape);
  problem.run();
  const AttentionVerdict verdict = judge_attention(problem.arguments());
  expect_no_faults(verdict);
  EXPECT_LT(problem.device_bytes() + verdict.reference_bytes, 8 * kGiB);
}

INSTANTIATE_TEST_SUITE_P(Kernels, AnyAttention, testing::ValuesIn(all_kernels()), subject_name);

}  // namespace
}  // namespace stoker::kernels
