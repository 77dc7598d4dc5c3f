#include <gmock/gmock.h>

#include "core/error.h"
#include "engine/sketch.h"

namespace stoker::testing {
namespace {

struct Blank : ModelBuilder {
  using ModelBuilder::ModelBuilder;
  Expr loss() override { return result; }
  Expr result;
};

class Builder : public ::testing::Test {
 protected:
  const ModelConfig config{.width = 12, .vocab = 50};
  Blank m{config};
  const Expr x = m.embedding("embed", m.tokens, 50, 12, kAnyInit);
  const Expr weight = m.matrix("weight", 7, 12, kAnyInit);
};

#define EXPECT_REFUSED(expression, text) \
  EXPECT_THAT([&] { expression; }, ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(text)))

TEST_F(Builder, AnErrorNamesTheOpItsShapesAndItsPlace) {
  m.enter_layer(3);
  const ir::Label label(x, "my_gate");
  EXPECT_REFUSED(x * slice(x, 0, 5),
                 "mul of (tokens, 12) and (tokens, 5) in my_gate in layer 3 needs equal rows or a "
                 "single one, and columns that divide the widest");
}

TEST_F(Builder, ShapesThatDoNotFitAreRefused) {
  EXPECT_REFUSED(x + weight, "(tokens, 12) and (7, 12)");
  EXPECT_REFUSED(sum(x, 5), "a group that divides the columns");
  EXPECT_REFUSED(largest(x, -1), "a group that divides the columns");
  EXPECT_REFUSED(roll(x, 0, 1), "a group that divides the columns");
  EXPECT_REFUSED(tile(x, 18), "a multiple of its columns");
  EXPECT_REFUSED(slice(x, 10, 3), "columns 10 to 12 to exist");
  EXPECT_REFUSED(pad(x, 1, 12), "room for all its columns");
  EXPECT_REFUSED(concat({x, weight}), "equal rows");
  EXPECT_REFUSED(concat({}), "no parts");
  EXPECT_REFUSED(broadcast(x, {ir::kTokens, 18}), "to divide (tokens, 18)");
  EXPECT_REFUSED(shift(weight), "a row for each token");
  EXPECT_REFUSED(running_sum(weight), "a row for each token");
  EXPECT_REFUSED(gather(x, m.tokens), "a table of fixed size");
  EXPECT_REFUSED(gather(weight, x), "one row number for each token");
  EXPECT_REFUSED(matmul(slice(x, 0, 4), weight, "name"), "a weight with as many columns");
  EXPECT_REFUSED(matmul(x, x, "name"), "a weight with as many columns");
  EXPECT_REFUSED(attention(x, x, x, 5, 9), "whole heads");
  EXPECT_REFUSED(attention(x, x, slice(x, 0, 6), 6, 9), "those of q and k at most that");
  EXPECT_REFUSED(attention(slice(x, 0, 5), slice(x, 0, 5), x, 6, 9), "as many in k as in v");
  EXPECT_REFUSED(attention(slice(x, 0, 6), slice(x, 0, 4), x, 6, 9), "a multiple of that in q");
  EXPECT_REFUSED(attention(x, x, x, 6, 9, x), "one first key for each token");
  EXPECT_REFUSED(head_loss(x, weight, m.targets, 50, 0), "a row of the weight for each token id");
  EXPECT_REFUSED(m.random(0), "at least one column");
  EXPECT_REFUSED(table(m.graph, {}), "at least one column");
}

TEST_F(Builder, BitsAreTakenOnlyOfIntegers) {
  EXPECT_REFUSED(x % 3, "needs integers");
  EXPECT_REFUSED(m.tokens ^ 0.5, "needs integers");
}

TEST_F(Builder, AnExprThatWasNeverSetIsRefused) {
  EXPECT_REFUSED(x + Expr{}, "never set");
  EXPECT_REFUSED(sum(Expr{}), "never set");
  EXPECT_REFUSED(m.linear("up", Expr{}, 4, kAnyInit), "never set");
  EXPECT_REFUSED(rms_norm(Expr{}, 0.1), "never set");
}

TEST_F(Builder, ANameIsOneParameter) {
  EXPECT_EQ(m.matrix("weight", 7, 12, kAnyInit).id, weight.id);
  EXPECT_REFUSED(m.matrix("weight", 8, 12, kAnyInit), "weight as (7, 12) and as (8, 12)");
  EXPECT_REFUSED(m.linears("both", x, {{"weight", 7}, {"other", 7}}, kAnyInit), "weight twice");
  EXPECT_REFUSED(m.linears("both", x, {{"same", 7}, {"same", 7}}, kAnyInit), "same twice");
  EXPECT_REFUSED(m.linears("none", x, {}, kAnyInit), "none has no elements");
  EXPECT_REFUSED(m.vector("gain", 0, kAnyInit), "gain has no elements");
  m.enter_layer(2);
  EXPECT_EQ(m.matrix("weight", 8, 12, kAnyInit).node().name, "layers.2.weight");
}

TEST_F(Builder, TheLossIsOneFloatForEachToken) {
  for (const Expr& wrong : {Expr{}, x, m.tokens, m.vector("scalar", 1, kAnyInit)}) {
    m.result = wrong;
    EXPECT_REFUSED(m.finish(), "one float for each token");
  }
}

}  // namespace
}  // namespace stoker::testing
