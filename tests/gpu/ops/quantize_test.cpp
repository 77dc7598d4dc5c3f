#include "gpu/ops/op_case.h"

namespace stoker {
namespace {

op::QuantizeGroup cast_of(Value x, const Fp8Values& fp8) { return {{{x, fp8}}}; }

OpCase quantize_case(int64_t rows, int64_t cols, const OpCase::Copies& copies) {
  OpCase test;
  test.add(cast_of(test.random(rows, cols), test.fp8(rows, cols, copies)));
  return test;
}

TEST_F(GpuOps, Quantize) {
  constexpr std::pair<int64_t, int64_t> kFp8Shapes[] = {
      {16, 16}, {48, 272}, {176, 640}, {32, 2048}};
  constexpr OpCase::Copies kCopies[] = {{true, false}, {true, true, DType::e5m2}, {false, true}};
  for (const auto& [rows, cols] : kFp8Shapes) {
    for (const OpCase::Copies& copies : kCopies) {
      CHECK_CASE(quantize_case(rows, cols, copies), "{} x {}", rows, cols);
    }
  }
  quantize_case(37, 40, {true, false, DType::e4m3, 0.5F}).check();  // saturates
}

TEST_F(GpuOps, QuantizeFindsTheLargestMagnitude) {
  const OpCase::Fill fills[] = {
      [](int64_t) { return 0.0F; },
      [](int64_t i) { return -1.0F - static_cast<float>(i % 7); },
      [](int64_t i) { return i == 144 * 272 - 1 ? -3000.0F : 0.01F; },
  };
  for (const OpCase::Fill& fill : fills) {
    OpCase test;
    const Fp8Values fp8 = test.fp8(144, 272, {true, true});
    test.add(cast_of(test.filled(144, 272, DType::bf16, fill), fp8));
    // A smaller tensor afterwards must not lower it.
    test.add(cast_of(test.random(16, 16, DType::bf16, 0),
                     {test.result(16, 16, DType::e4m3), {}, fp8.scale}));
    test.check();
  }
}

TEST_F(GpuOps, QuantizeGroupOfUnlikeMembers) {
  OpCase test;
  op::QuantizeGroup group;
  for (int64_t i = 0; i < int64_t{op::QuantizeGroup::kMostMembers}; ++i) {
    const int64_t rows = 16 + i % 4 * 64, cols = 48 + i % 5 * 112;
    group.members.push_back(
        {test.random(rows, cols), test.fp8(rows, cols, {i % 3 != 2, i % 3 != 0})});
  }
  test.add(group);
  test.check();
}

}  // namespace
}  // namespace stoker
