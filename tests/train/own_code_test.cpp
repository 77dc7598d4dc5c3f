#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "backend/cpu/cpu_device.h"
#include "core/log.h"
#include "core/run_files.h"
#include "core/scratch_folder.h"
#include "formats/export.h"
#include "formats/own_model.h"
#include "infer/scoring.h"
#include "model/decoder.h"
#include "model/model_hash.h"
#include "optim/rules.h"
#include "ranks/launch.h"
#include "train/job.h"

// Runs of a program that has its own model or optimizer rules.
namespace stoker {
namespace {

using ::testing::AllOf;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

template <int Tenths>
struct Leaky : Decoder {
  using Decoder::Decoder;
  Expr activation(Expr h) override { return leaky_relu(h, Tenths / 10.0); }
};

struct Scaled : Decoder {
  using Decoder::Decoder;
  Expr mlp(Expr n) override { return Decoder::mlp(n * vector("scale", 1, constant_init(3))); }
};

// Declares a weight and a table early, and uses neither.
struct Reordered : Decoder {
  using Decoder::Decoder;
  Expr embed() override {
    vector("spare", 3, {});
    table(graph, std::vector{1.0F});
    return Decoder::embed();
  }
};

struct HalfHeads : Decoder {
  using Decoder::Decoder;
  Expr attend(Expr /*n*/, Expr q, Expr k, Expr v) override {
    return ir::attention(q, k, v, config.head_size / 2, 5, document_starts(tokens, 0));
  }
};

struct Dropout : Decoder {
  using Decoder::Decoder;
  Expr embed() override {
    return Decoder::embed() * where(is_training(), random(config.width) > 0.5, 1);
  }
};

// Predicts the token after the next, and nothing at a sequence's end.
struct LooksFurther : Decoder {
  using Decoder::Decoder;
  Expr loss() override {
    const Expr next = Decoder::loss();
    return head_loss(next.in(0), next.in(1), shift(targets + 1, -1) - 1, config.vocab,
                     config.logit_cap);
  }
};

// It has the presets' state tensors, so only its hash tells it from them.
ParameterGroup all_adamw(const Parameter& /*parameter*/, const OptimConfig& /*optim*/,
                         const ModelConfig& /*model*/) {
  return {"all", adamw(0.01, 0.5, 0.9, 1e-8, 0)};
}

Settings small(const std::vector<std::string>& more = {}) {
  Settings settings = Settings::from_arguments(
      {"tiny", "model.layers=1", "model.width=32", "model.heads=2", "model.context=16",
       "model.vocab=300", "train.batch_tokens=64", "train.micro_batch=2", "train.steps=3",
       "train.device=cpu", "optim.kind=adamw", "optim.lr=0.02", "eval.tokens=64"});
  settings.add_arguments(more);
  return settings;
}

ModelConfig model_of(ModelDefinition definition, const std::vector<std::string>& more = {}) {
  ModelConfig model = small(more).resolve().model;
  model.definition = definition;
  return model;
}

class OwnCode : public ::testing::Test {
 protected:
  OwnCode() {
    setenv("STOKER_CACHE", (folder / "cache").c_str(), 1);
    std::string lines;
    for (int line = 0; line < 2000; ++line) lines += fmt::format("{} and {}\n\n", line, line % 7);
    write_file(text, lines);
  }

  double train(const std::string& out, ModelDefinition definition, Grouping grouping = nullptr,
               const std::vector<std::string>& more = {}, const std::string& init = "",
               Ranks& ranks = Ranks::alone()) const {
    TrainJob job{
        .inputs = open_inputs(small(more), text, init, out), .folder = out, .ranks = &ranks};
    if (definition != nullptr) job.inputs.config.model.definition = definition;
    job.inputs.config.optim.grouping = grouping;
    return run_job(job).figures.find("val_loss").value_or(-1);
  }

  double loss_of(const StoredModel& model) const {
    return score(model, scoring_settings(run, {"train.device=cpu"}), text, "")
        .find("val_loss")
        .value_or(-2);
  }

  QuietLog quiet;
  ScratchFolder folder;
  std::string text = folder / "text.txt", run = folder / "run";
};

TEST_F(OwnCode, AModelIsRefusedWithoutItsCode) {
  train(run, define<Leaky<1>>);
  for (const std::string& path : {run, RunFiles{run}.checkpoints().at(0)}) {
    const auto refused = AllOf(HasSubstr(path), HasSubstr("own model code"));
    EXPECT_THAT(error_of([&] { loss_of(load_model(path)); }), refused);
    for (const char* format : {"safetensors", "hf", "llmc"}) {
      EXPECT_THAT(error_of([&] { export_model(load_model(path), format, folder / "out", {}); }),
                  refused);
    }
    EXPECT_THAT(error_of([&] { train(folder / "next", nullptr, nullptr, {}, path); }),
                HasSubstr("own model code"));
    EXPECT_THAT(error_of([&] { load_model(path, define<Leaky<2>>); }), HasSubstr("another model"));
  }
  EXPECT_THAT(error_of([&] { train(run, nullptr); }), HasSubstr("the model's code has changed"));
}

TEST_F(OwnCode, ItsProgramScoresExportsAndContinuesIt) {
  const double loss = train(run, define<Scaled>);
  const std::string checkpoint = RunFiles{run}.checkpoints().at(0), copy = folder / "copy";
  const StoredModel model = load_model(checkpoint, define<Scaled>);
  export_model(model, "safetensors", copy, {});
  for (const std::string& path : {run, checkpoint, copy}) {
    EXPECT_NEAR(loss_of(load_model(path, define<Scaled>)), loss, 1e-5);
  }
  EXPECT_THAT(error_of([&] { loss_of(load_model(copy)); }), HasSubstr("own model code"));
  EXPECT_THAT(error_of([&] { export_model(model, "hf", folder / "hf", {}); }),
              HasSubstr("use --to safetensors"));

  const double further = train(folder / "next", define<Scaled>, nullptr, {}, checkpoint);
  EXPECT_LT(further, loss);
  remove_file(RunFiles{folder / "next"}.summary());
  EXPECT_NEAR(train(folder / "next", define<Scaled>), further, 1e-5);
}

TEST_F(OwnCode, AResumeNeedsTheSameRules) {
  const double loss = train(run, nullptr, all_adamw);
  EXPECT_NEAR(loss_of(load_model(run)), loss, 1e-5);
  EXPECT_THAT(error_of([&] { train(run, nullptr); }),
              HasSubstr("the optimizer's code has changed"));
  remove_file(RunFiles{run}.summary());
  EXPECT_NEAR(train(run, nullptr, all_adamw), loss, 1e-5);
}

TEST_F(OwnCode, MuonRefusesARuleThatItWouldIgnore) {
  const Grouping with_both = [](const Parameter& one, const OptimConfig& optim,
                                const ModelConfig& model) {
    ParameterGroup group = preset_group(one, optim, model);
    group.rule = [](Update& update) { return 0.5 * update.weights; };
    return group;
  };
  EXPECT_THAT(error_of([&] { train(run, nullptr, with_both, {"optim.kind=muon"}); }),
              HasSubstr("neither a rule nor a table"));
}

// Ranks are forked, which needs a process that has no threads yet.
TEST_F(OwnCode, EveryRankRunsIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto compare = [&] {
    double together = 0;
    run_as_ranks({}, 2, [&](Ranks& ranks) {
      together = train(run, define<Leaky<1>>, all_adamw, {}, "", ranks);
      return 0;
    });
    const double alone = train(folder / "alone", define<Leaky<1>>, all_adamw);
    std::filesystem::remove_all(folder.path());
    std::_Exit(std::abs(together - alone) < 1e-4 ? 0 : 1);
  };
  EXPECT_EXIT(compare(), ::testing::ExitedWithCode(0), "");
}

// Every step reads the same tokens with the same weights.
TEST(OwnModel, DrawsChangeWithTheStepAndTheSeed) {
  struct Losses : Observer {
    void on_step(Trainer& /*trainer*/, const StepRecord& record) override {
      all.insert(record.loss);
    }
    std::set<double> all;
  } losses;
  for (const char* seed : {"train.seed=1", "train.seed=2", "train.seed=1"}) {
    Config config = small({seed, "model.head_std=0.5"}).resolve();
    config.model.definition = define<Dropout>;
    config.optim.lr = 0;
    Runtime runtime(config, Purpose::training);
    runtime.engine().initialize(0);
    TrainerInputs inputs{.peaks = runtime.peaks()};
    inputs.batches = [](int64_t /*step*/, std::span<int32_t> rows) { std::ranges::fill(rows, 7); };
    inputs.observers = {&losses};
    Trainer(config, runtime.engine(), inputs, {}).run();
  }
  EXPECT_EQ(losses.all.size(), 6);
}

TEST(OwnModel, AHeadTakesComputedTargets) {
  const auto losses = [](ModelDefinition definition, const std::vector<int32_t>& targets) {
    Config config = small({"model.head_std=0.5"}).resolve();
    config.model.definition = definition;
    Runtime runtime(config, Purpose::evaluation);
    runtime.engine().initialize(0);
    return runtime.engine().row_losses(std::vector<int32_t>(16, 5), targets);
  };
  std::vector<int32_t> targets(16), later(16, -1);
  std::iota(targets.begin(), targets.end(), 100);
  std::iota(later.begin(), later.end() - 1, 101);
  EXPECT_THAT(losses(define<LooksFurther>, targets),
              Pointwise(FloatNear(1e-5), losses(nullptr, later)));
}

TEST(ModelHash, FollowsWhatIsComputedAndNothingElse) {
  const std::string plain = model_hash(model_of(nullptr));
  EXPECT_EQ(model_hash(model_of(define<Reordered>)), plain);
  EXPECT_EQ(model_hash(model_of(nullptr, {"model.embed_std=0.5"})), plain);
  EXPECT_NE(model_hash(model_of(define<Leaky<1>>)), model_hash(model_of(define<Leaky<2>>)));
  for (const char* change : {"model.norm_epsilon=0.001", "model.mlp=gelu", "model.logit_cap=7",
                             "model.rotary_base=500", "model.document_separator=3"}) {
    EXPECT_NE(model_hash(model_of(nullptr, {change})), plain) << change;
  }
}

TEST(Planning, AttentionsKernelIsChosenForWhatTheModelComputes) {
  const PlanRequest request{model_of(define<HalfHeads>), {}, 16, 1};
  const KernelRequest kernels = request.kernels();
  EXPECT_EQ(kernels.heads, (HeadLayout{4, 4, request.model.head_size / 2, 16}));
  EXPECT_EQ(kernels.window, 5);
  EXPECT_TRUE(kernels.document_mask);
}

TEST(Planning, SkipsNoMicroBatchThatFits) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const PlanRequest asked{model_of(nullptr), OptimConfig{}, 16, 24};
  const Target& target = cpu->select_kernels(asked.kernels());
  for (const int64_t size : {1, 2, 3, 4, 6, 8, 12}) {
    PlanRequest exact = asked, capped = asked;
    exact.micro_batch = size;
    capped.memory_bytes = plan_run(exact, target).peak_bytes();
    const PlanRequest chosen = plan_run(capped, target).request;
    EXPECT_GE(chosen.micro_batch, size);
    EXPECT_EQ(chosen.recompute, Recompute::none);
  }
}

}  // namespace
}  // namespace stoker
