#include "runtime/check/jitter.h"

#include <limits>
#include <utility>

namespace stoker {
namespace {

constexpr float kShare = 0x1p-8F;

}  // namespace

Jitter::Jitter(int number) : random_(number / 2, "jitter"), sign_(number % 2 == 0 ? 1 : -1) {}

float Jitter::factor() {
  return 1 + kShare * static_cast<float>(sign_ * (2 * random_.uniform() - 1));
}

KernelOp Jitter::disturbed(KernelOp op) {
  for (Body* body : bodies_of(op)) {
    std::vector<int32_t> moved;
    const auto last = [&] { return static_cast<int32_t>(body->steps.size() - 1); };
    for (Step step : std::exchange(body->steps, {})) {
      for (int32_t& operand : step.in) operand = moved[operand];
      body->steps.push_back(step);
      // Settings are exact on both sides, and a decay rate just under 1 must stay there.
      if (!step.is_int && !step.is_uniform()) {
        body->steps.push_back({.number = factor()});
        body->steps.push_back(
            {ir::Op::mul, {last() - 1, last()}, {step.map.period, step.map.group}, step.by_row});
      }
      moved.push_back(last());
    }
    for (Sink& sink : body->sinks) sink.step = moved[sink.step];
  }
  return op;
}

// A narrow format has no step as small as kShare, so only some of its numbers take one.
template <typename Code>
void Jitter::nudge(Code& code, Code largest, int64_t one_in) {
  const int magnitude = code & (std::numeric_limits<Code>::max() >> 1);
  if (random_.below(one_in) == 0 && magnitude > 0 && magnitude < largest)
    code += random_.below(2) == 0 ? sign_ : -sign_;
}

void Jitter::disturb(const Tensor& tensor) {
  for (int64_t first = 0; first < tensor.rows * tensor.pitch(); first += tensor.pitch()) {
    for (int64_t at = first; at < first + tensor.cols; ++at) {
      if (tensor.dtype == DType::f32) {
        tensor.as<float>()[at] *= factor();
      } else if (tensor.dtype == DType::bf16) {
        nudge<uint16_t>(tensor.as<uint16_t>()[at], 0x7F7F, 4);
      } else if (is_fp8(tensor.dtype)) {
        nudge<uint8_t>(tensor.as<uint8_t>()[at], 0x7B, 512);
      }
    }
  }
}

}  // namespace stoker
