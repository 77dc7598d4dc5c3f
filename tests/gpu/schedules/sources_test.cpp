// What must never reach a generated source.
#include <gmock/gmock.h>

#include "compile/cost.h"
#include "gpu/schedules/planned.h"
#include "model/decoder.h"
#include "runtime/check/rehearsal.h"

namespace stoker::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

using Sources = std::map<std::string, Node>;

// The ops whose source is new.
std::vector<std::string> to_compile(const Sources& wanted, const Sources& known) {
  std::vector<std::string> names;
  for (const auto& [source, node] : wanted) {
    if (!known.contains(source)) names.push_back(describe(node));
  }
  return names;
}

class GeneratedSources : public ::testing::TestWithParam<Preset> {
 protected:
  static Config config(Arguments changes = {}) {
    changes.emplace_back("model.layers=2");
    return GetParam().config(changes);
  }
};

TEST_P(GeneratedSources, HoldNoRateOrConstant) {
  // With a cap, since having none is another model.
  const std::string cap = "model.logit_cap=15";
  for (const char* card : {"h100", "rtx 5090"}) {
    const Sources before = Planned(config({cap}), card).sources();
    ASSERT_THAT(before, Not(IsEmpty()));
    for (const char* change :
         {"optim.lr=0.00123", "optim.beta1=0.77", "optim.beta1=0.95", "optim.weight_decay=0.033",
          "optim.weight_decay=0", "model.norm_epsilon=0.0003", "model.logit_cap=21.5",
          "model.logit_cap=1", "model.rotary_base=31415", "train.micro_batch=8",
          "train.micro_batch=1"}) {
      EXPECT_THAT(to_compile(Planned(config({cap, change}), card).sources(), before), IsEmpty())
          << change << " on " << card;
    }
  }
}

TEST_P(GeneratedSources, OfTheStartUpChecksShortStepAreTheRunsOwn) {
  for (const char* card : {"h100", "rtx 5090"}) {
    // The check shrinks larger tables, and their size is in the hash's kernel.
    const bool has_tables = config().model.ngram_rows > 0;
    Planned planned(has_tables ? config({"model.ngram_rows=1024"}) : config(), card);
    const Sources of_run = planned.sources();
    planned.plan = plan_run(short_request(planned.plan), *planned.target);
    EXPECT_THAT(to_compile(of_run, planned.sources()), IsEmpty()) << card;
  }
}

const std::string kOddName = "zebra\" */ '\\\n#error zebra {0} /* //";

// The same model whatever the name, which is in parameters, labels, matmuls and FP8 scales.
template <bool kIsOdd>
class Named : public Decoder {
 public:
  using Decoder::Decoder;

  Expr mlp(Expr n) override {
    const std::string name = kIsOdd ? kOddName : "plain";
    const ir::Label label(graph, name);
    const Expr row = embedding(name + ".table", tokens, config.vocab, config.width, {});
    const Expr gain = vector(name + ".gain", config.width, constant_init(1));
    return Decoder::mlp(tanh(linear(name, n + row, config.width, from_stream(), true)) * gain);
  }
};

TEST_P(GeneratedSources, HoldNoName) {
  Config odd = config(), plain = odd;
  odd.model.definition = define<Named<true>>;
  plain.model.definition = define<Named<false>>;
  for (const char* card : {"h100", "rtx 5090"}) {
    const Sources sources = Planned(odd, card).sources();
    std::string ops;
    for (const auto& [source, node] : sources) {
      EXPECT_EQ(source.find("zebra"), std::string::npos) << describe(node);
      ops += describe(node);
    }
    EXPECT_THAT(ops, HasSubstr(kOddName));
    EXPECT_THAT(to_compile(sources, Planned(plain, card).sources()), IsEmpty());
  }
}

TEST_P(GeneratedSources, HoldNothingOfHoppersWhenPortable) {
  const Planned planned(config({"train.kernels=portable"}), "h100");
  for (const Node& node : planned.nodes()) {
    EXPECT_THAT(planned.target->kernel_name(node.op), Not(HasSubstr("hopper"))) << describe(node);
    const std::string source = planned.target->source_of(node.op);
    EXPECT_THAT(source, Not(HasSubstr("sm90"))) << describe(node);
    EXPECT_TRUE(source.empty() || source.starts_with("#define STOKER_PORTABLE")) << describe(node);
  }
}

INSTANTIATE_TEST_SUITE_P(Presets, GeneratedSources, ::testing::ValuesIn(kPresets),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace stoker::testing
