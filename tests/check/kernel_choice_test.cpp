#include "runtime/check/kernel_choice.h"

#include <gmock/gmock.h>

#include <barrier>
#include <future>
#include <set>

#include "check/made_up_gpu.h"
#include "check/touchy.h"
#include "core/scratch_folder.h"
#include "engine/frontier.h"
#include "engine/random_models.h"
#include "engine/runs.h"
#include "runtime/check/rehearsal.h"
#include "train/setup.h"

namespace stoker::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class StartUpCheck : public ::testing::Test {
 protected:
  StartUpCheck() {
    setenv("STOKER_CACHE", cache.path().c_str(), 1);
    request.model.layers = 1;
    request.fp8 = true;
  }

  ChosenKernels choose(bool time_fp8 = false) {
    return choose_kernels(gpu, request, {.check = true, .time_fp8 = time_fp8});
  }

  std::vector<KernelVerdict> verdicts() {
    return check_kernels(gpu, plan_run(request, gpu.select_kernels(request.kernels())));
  }

  ScratchFolder cache;
  MadeUpGpu gpu;
  PlanRequest request = small_request("autoresearch", 16);
};

TEST_F(StartUpCheck, KeepsSoundKernels) {
  const ChosenKernels chosen = choose();
  EXPECT_EQ(chosen.findings.check, "passed");
  EXPECT_GT(chosen.findings.kernels, 30);
  EXPECT_THAT(chosen.findings.fallbacks, IsEmpty());
  EXPECT_TRUE(chosen.plan.request.fp8 && chosen.plan.request.fuse);
}

TEST_F(StartUpCheck, CatchesAFaultInEachKernelOfAStep) {
  std::set<std::string> names;
  for (const KernelVerdict& verdict : verdicts()) names.insert(describe(verdict.node.value()));
  ASSERT_TRUE(names.contains("muon") && names.contains("adamw") && names.contains("attention"));
  names.erase("zero");  // twice nothing is right
  for (const std::string& wrong : names) {
    gpu.is_spoiled = [&](const std::string& name) { return name.starts_with(wrong + " on "); };
    gpu.damage = Damage::doubled;
    const KernelVerdict last = verdicts().back();
    EXPECT_THAT(last.fault, HasSubstr("the CPU's")) << wrong;
    EXPECT_EQ(describe(last.node.value()), wrong);
  }
}

TEST_F(StartUpCheck, GoesFromFp8ToBf16WhateverTheDamage) {
  gpu.spoil("down: matmul(fp8)");
  for (const auto& [damage, words] : {std::pair{Damage::zeroed_rows, "differs from the CPU's by"},
                                      {Damage::doubled, "differs from the CPU's by"},
                                      {Damage::one_nan, "holds NaN"},
                                      {Damage::failed_launch, "too many resources"}}) {
    gpu.damage = damage;
    const ChosenKernels chosen = choose();
    EXPECT_FALSE(chosen.plan.request.fp8 || chosen.plan.request.portable);
    EXPECT_THAT(chosen.findings.fallbacks,
                ElementsAre(AllOf(HasSubstr(words), EndsWith("with train.precision=bf16"))));
  }
}

TEST_F(StartUpCheck, TakesAnotherAttentionAndKeepsFp8) {
  gpu.spoil("attention on hopper");
  const ChosenKernels chosen = choose();
  EXPECT_TRUE(chosen.plan.request.fp8);
  EXPECT_THAT(chosen.findings.fallbacks,
              ElementsAre(AllOf(HasSubstr("'attention' (hopper) is wrong"),
                                EndsWith("train.attention=portable"))));
}

TEST_F(StartUpCheck, TriesEveryAttentionEvenIfOneWasNamed) {
  request.attention = "hopper";
  gpu.is_spoiled = [](const std::string& name) {
    return name.starts_with("attention on") && !name.ends_with("cudnn");
  };
  EXPECT_EQ(choose().plan.request.attention, "cudnn");
  gpu.spoil("attention on");
  EXPECT_THAT(error_of<RunError>([&] { choose(); }), HasSubstr("no other kernel is left"));
}

TEST_F(StartUpCheck, KeepsFp8WhenAnotherKernelCannotBeLaunched) {
  request.fp8_head = false;
  gpu.spoil("head.d_weight: matmul on hopper");
  gpu.damage = Damage::failed_launch;
  EXPECT_THAT(choose().findings.fallbacks, ElementsAre(EndsWith("train.kernels=portable")));
}

TEST_F(StartUpCheck, GoesFromHopperToPortableAndThenToUnfused) {
  request.fp8 = false;
  gpu.spoil("up: matmul+");
  const ChosenKernels chosen = choose();
  EXPECT_THAT(chosen.findings.fallbacks,
              ElementsAre(EndsWith("train.kernels=portable"), EndsWith("train.fuse=false")));

  // The run that follows uses the sound kernels.
  const Step ours = run_step(gpu, chosen.plan.request, *chosen.target);
  expect_same_step(ours, run_step(*open_cpu_device(1), request), 5e-3, 3e-2);
}

TEST_F(StartUpCheck, StopsWhenNoKernelIsLeft) {
  gpu.spoil("adamw");
  EXPECT_THAT(error_of<RunError>([&] { choose(); }),
              AllOf(HasSubstr("'adamw'"), HasSubstr("stoker doctor --full"),
                    HasSubstr("train.check_kernels=false")));
  EXPECT_EQ(choose_kernels(gpu, request, {}).findings.check, "skipped");
}

TEST_F(StartUpCheck, RemembersAPassForOneCardAndOneSetOfKernels) {
  gpu.serial = "one";
  gpu.spoil("matmul(fp8)");
  EXPECT_FALSE(choose().plan.request.fp8);
  gpu.spoil("no kernel");
  EXPECT_EQ(choose().findings.check, "passed");  // a failure is not kept

  gpu.launches = 0;
  request.optim->lr /= 2;
  EXPECT_EQ(choose().findings.check, "remembered");
  EXPECT_EQ(gpu.launches, 0);

  request.model.mlp = ActivationKind::gelu;
  EXPECT_EQ(choose().findings.check, "passed");
  gpu.serial = "another";
  EXPECT_EQ(choose().findings.check, "passed");
}

TEST_F(StartUpCheck, RaisesNoAlarmOverRounding) {
  gpu.is_rough = true;
  request.model.definition = define<Touchy>;
  EXPECT_THAT(choose().findings.fallbacks, IsEmpty());
  for (uint64_t seed = 0; seed < 8; ++seed) {
    request = random_request(seed, true);
    request.length = 12;
    request.fp8 = seed % 2 == 0;
    EXPECT_THAT(choose().findings.fallbacks, IsEmpty()) << "seed " << seed;
  }
}

using Fastest = StartUpCheck;

TEST_F(Fastest, TakesFp8OnlyForAGainAndTimesItOnce) {
  gpu.serial = "slow at FP8";
  EXPECT_FALSE(choose(true).plan.request.fp8);
  gpu.fp8_matmul_ms = 5;
  EXPECT_FALSE(choose(true).plan.request.fp8);

  gpu.serial = "fast at FP8";
  const ChosenKernels chosen = choose(true);
  EXPECT_TRUE(chosen.plan.request.fp8);
  EXPECT_GT(chosen.findings.fp8_speedup, 1.05);
}

TEST_F(Fastest, NeverTakesFp8ThatIsFastButWrong) {
  gpu.fp8_matmul_ms = 5;
  gpu.spoil("matmul(fp8)");
  const ChosenKernels chosen = choose(true);
  EXPECT_FALSE(chosen.plan.request.fp8);
  EXPECT_THAT(chosen.findings.fallbacks, ElementsAre(EndsWith("train.precision=bf16")));
}

TEST_F(Fastest, TakesBf16WhenFp8FailsInItsTiming) {
  gpu.spoil("matmul(fp8)");
  gpu.damage = Damage::failed_launch;
  EXPECT_FALSE(choose_kernels(gpu, request, {.time_fp8 = true}).plan.request.fp8);
}

TEST(Fp8Use, FollowsTheCardTheWidthAndTheSettings) {
  const auto use = [](const char* card, Arguments settings = {}) {
    settings.insert(settings.begin(), "autoresearch");
    return fp8_use(Settings::from_arguments(settings).resolve(), card_named(card),
                   {13000, {"80", "90a"}});
  };
  EXPECT_EQ(use("h100"), Fp8Use::yes);
  EXPECT_EQ(use("h100", {"train.deterministic=true"}), Fp8Use::yes);
  EXPECT_EQ(use("h100", {"train.kernels=portable"}), Fp8Use::if_faster);
  EXPECT_EQ(use("h100", {"train.fastest=bf16"}), Fp8Use::no);
  EXPECT_EQ(use("a100", {"train.fastest=fp8"}), Fp8Use::no);
  for (const char* card : {"l40s", "b200", "rtx5090"}) {
    EXPECT_EQ(use(card), Fp8Use::if_faster);
    EXPECT_EQ(use(card, {"train.deterministic=true"}), Fp8Use::no);
    EXPECT_EQ(use(card, {"train.fastest=fp8"}), Fp8Use::yes);
    EXPECT_EQ(use(card, {"model.width=384", "train.fastest=fp8"}), Fp8Use::no);
    EXPECT_EQ(use(card, {"train.precision=bf16", "train.fastest=fp8"}), Fp8Use::no);
  }
}

// Two ranks as threads.
class Pair : public HostCollective {
 public:
  struct Table {
    std::barrier<> both{2};
    std::array<const void*, 2> offers{};
  };

  Pair(Table& table, int32_t rank) : table_(table), rank_(rank) {}

  int32_t rank() const override { return rank_; }
  int32_t count() const override { return 2; }
  void gather(const void* mine, int64_t bytes, void* all) override {
    table_.offers.at(rank_) = mine;
    table_.both.arrive_and_wait();
    std::memcpy(all, table_.offers[0], bytes);
    std::memcpy(static_cast<std::byte*>(all) + bytes, table_.offers[1], bytes);
    table_.both.arrive_and_wait();
  }
  void sum(std::span<const Stretch> /*stretches*/) override { ADD_FAILURE(); }
  void share(std::span<const Stretch> /*stretches*/) override { ADD_FAILURE(); }
  void finish() override {}

 private:
  Table& table_;
  int32_t rank_;
};

class TwoRanks : public StartUpCheck {
 protected:
  std::array<ChosenKernels, 2> choose_on_both(bool time_fp8) {
    Pair::Table table;
    const auto choose_on = [&](int32_t rank, Device* device) {
      Ranks ranks({rank, 2, rank, 2}, std::make_unique<Pair>(table, rank), 600);
      PlanRequest own = request;
      own.rank = rank;
      own.ranks = 2;
      return choose_kernels(*device, own, {.check = true, .time_fp8 = time_fp8}, ranks);
    };
    auto follower = std::async(std::launch::async, choose_on, 1, &second);
    return {choose_on(0, &gpu), follower.get()};
  }

  MadeUpGpu second;
};

TEST_F(TwoRanks, BothLeaveAKernelThatIsWrongOnOne) {
  second.spoil("matmul(fp8)");
  for (const ChosenKernels& chosen : choose_on_both(false)) {
    EXPECT_FALSE(chosen.plan.request.fp8);
    EXPECT_THAT(chosen.findings.fallbacks, ElementsAre(HasSubstr("on rank 1")));
  }
}

TEST_F(TwoRanks, SparseTablesRaiseNoAlarm) {
  request = small_frontier();
  gpu.is_rough = true;
  for (const ChosenKernels& chosen : choose_on_both(false)) {
    EXPECT_EQ(chosen.findings.check, "passed");
    EXPECT_THAT(chosen.findings.fallbacks, IsEmpty());
  }
}

TEST_F(TwoRanks, BothTakeFp8OnlyIfTheSlowerGains) {
  gpu.fp8_matmul_ms = 5;
  for (const ChosenKernels& chosen : choose_on_both(true)) EXPECT_FALSE(chosen.plan.request.fp8);
  second.fp8_matmul_ms = 5;
  for (const ChosenKernels& chosen : choose_on_both(true)) EXPECT_TRUE(chosen.plan.request.fp8);
}

}  // namespace
}  // namespace stoker::testing
