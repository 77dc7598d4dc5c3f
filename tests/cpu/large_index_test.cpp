// Tensors of over 2^31 elements. Only their last rows are touched, so the rest takes no memory.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include "cpu/truths.h"

namespace stoker::testing {
namespace {

class LargeIndex : public ::testing::Test {
 protected:
  static constexpr int64_t kCols = 32768;
  static constexpr int32_t kLast = 70000;

  void SetUp() override {
    memory_ = mmap(nullptr, huge.bytes(), PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory_ == MAP_FAILED) GTEST_SKIP() << "this machine does not overcommit memory";
    w.bind(Region::cache, memory_);
    w.write(last_row, row);
  }

  void TearDown() override {
    if (memory_ != MAP_FAILED) munmap(memory_, huge.bytes());
  }

  Workbench w;
  const Value huge = in_region(Region::cache, DType::f32, 0, kLast + 1, kCols);
  const Value last_row = huge.row_range(kLast, 1);
  const Table row = w.random_table(1, kCols);

 private:
  void* memory_ = MAP_FAILED;
};

TEST_F(LargeIndex, TheLastRowOfATableIsReadAndAddedTo) {
  const Value index = w.integers({kLast});
  const Value read = w.compute({index, huge}, [](const auto& in) { return gather(in[1], in[0]); });
  w.run(op::Rows{
      {.rows = 1,
       .cols = kCols,
       .sources = {{read}},
       .steps = {{.op = ir::Op::input, .map = {kCols, 1}, .by_row = true}},
       .sinks = {
           {.kind = Sink::Kind::scatter, .to = huge, .order = w.integers({0}), .keys = index}}}});
  EXPECT_EQ(relative_error(w[last_row], 2 * row), 0);
}

TEST_F(LargeIndex, TheLastRowOfLogitsHasItsOwnLoss) {
  std::vector<int32_t> targets(kLast + 1, -1);
  targets.back() = 5;
  const op::CrossEntropy op{huge, w.integers(targets), w.blank(kLast + 1, 1), kCols};
  w.run(op);
  EXPECT_NEAR(w[op.row_loss](kLast, 0), true_losses(row, {5}, kCols, 0)(0, 0), 1e-5);
}

}  // namespace
}  // namespace stoker::testing
