#include <array>

#include "gpu/ops/op_case.h"

namespace stoker {
namespace {

TEST_F(GpuOps, SumAndZero) {
  for (const int64_t size : {1, 257, 100003}) {
    OpCase test;
    const Value x = test.random(size, 1, DType::f32, 1, 1);
    test.add(op::Sum{x, test.scalar(3), false});
    test.add(op::Sum{x, test.scalar(3), true});
    test.add(op::Zero{test.result(size, 1)});
    CHECK_CASE(test, "{}", size);
  }
}

TEST_F(GpuOps, SortIsStable) {
  constexpr std::pair<int64_t, int64_t> kSizes[] = {
      {1, 256}, {65, 300}, {1001, 50}, {3000, 256}, {3000, 257}, {5000, 128256}, {40000, 1}};
  for (const auto& [rows, limit] : kSizes) {
    OpCase test;
    test.add(op::Sort{test.tokens(rows, limit), test.result(rows, 1, DType::i32),
                      test.result(rows, 1, DType::i32), limit});
    CHECK_CASE(test, "{} rows below {}", rows, limit);
  }
}

// The values are mostly negative, so that a maximum which starts from zero shows.
void check_scans(bool takes_max, bool backwards) {
  constexpr std::array<int64_t, 3> kShapes[] = {{1, 1, 1}, {3, 16, 8}, {5, 17, 13}, {2, 700, 70}};
  for (const auto& [sequences, length, cols] : kShapes) {
    const int64_t rows = sequences * length;
    for (const DType in : {DType::f32, DType::bf16}) {
      for (const DType out : {DType::f32, DType::bf16}) {
        OpCase test;
        test.add(op::Scan{test.random(rows, cols, in, 1, -1), test.result(rows, cols, out), length,
                          takes_max, backwards});
        CHECK_CASE(test, "{} x {} x {}, {} to {}", sequences, length, cols, name_of(in),
                   name_of(out));
      }
    }
  }
}

TEST_F(GpuOps, RunningSum) { check_scans(false, false); }
TEST_F(GpuOps, RunningSumBackwards) { check_scans(false, true); }
TEST_F(GpuOps, RunningMax) { check_scans(true, false); }
TEST_F(GpuOps, RunningMaxBackwards) { check_scans(true, true); }

TEST_F(GpuOps, ScanOfSomeColumnsIntoOthers) {
  OpCase test;
  test.add(op::Scan{test.random(60, 24).col_range(3, 5),
                    test.random(60, 9, DType::f32).col_range(2, 5), 20});
  test.check();
}

}  // namespace
}  // namespace stoker
