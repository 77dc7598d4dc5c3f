#include "compile/body.h"

#include <algorithm>

namespace stoker {

int64_t Body::reduced_group() const {
  const auto found = std::ranges::find_if(steps, ir::is_reduction, &Step::op);
  return found == steps.end() ? 0 : found->map.group;
}

std::vector<int32_t> Body::stages() const {
  std::vector<int32_t> stages;
  for (const Step& step : steps) {
    int32_t stage = 0;
    for (const int32_t operand : step.in) stage = std::max(stage, stages[operand]);
    stages.push_back(stage + (ir::is_reduction(step.op) ? 1 : 0));
  }
  return stages;
}

const Sink* Body::find(Sink::Kind kind) const {
  const auto found = std::ranges::find(sinks, kind, &Sink::kind);
  return found == sinks.end() ? nullptr : &*found;
}

Operands Body::operands() {
  Operands all{{&picks}, {}, {}};
  for (Source& source : sources) all.with({{&source.value, &source.scale, &source.index}, {}, {}});
  for (Sink& sink : sinks) {
    const bool overwrites = (sink.kind == Sink::Kind::store && !sink.index) ||
                            sink.kind == Sink::Kind::store_transposed;
    (overwrites ? all.writes : all.updates).push_back(&sink.to);
    all.with({{&sink.order, &sink.keys, &sink.index}, {}, {}}).with(sink.fp8);
  }
  return all;
}

}  // namespace stoker
