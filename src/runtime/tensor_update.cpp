#include "runtime/tensor_update.h"

#include <algorithm>
#include <numeric>

#include "compile/compiler.h"
#include "core/error.h"

namespace stoker {
namespace {

constexpr int64_t kSettingsCount = sizeof(UpdateSettings) / sizeof(float);

// It follows the arena.
Value settings_value() { return in_region(Region::io, DType::f32, 0, 1, kSettingsCount); }

struct Planned {
  Graph graph;
  std::vector<int32_t> buffers;

  Value outside(int64_t rows, int64_t cols, DType dtype) {
    buffers.push_back(graph.buffer_count());
    return graph.temporary(rows, cols, dtype);
  }
};

void plan_rule(const Rule& rule, Value weight, const Target& target, Planned& plan) {
  const int64_t cols = std::gcd(weight.size(), Parameters::kAlignment), rows = weight.size() / cols;
  Update update(cols);
  update.set(update.weights, rule(update));
  const Frame frame{
      .tokens = rows,
      .bound = {plan.outside(rows, cols, weight.dtype), plan.outside(rows, cols, weight.dtype),
                settings_value(), plan.outside(rows, cols, DType::f32),
                plan.outside(rows, cols, DType::f32)}};
  compile_into(plan.graph, update.graph, frame, target);
}

// Muon reads f32, so a bf16 weight and its gradient are widened first.
void plan_muon(const MuonRule& rule, Value weight, size_t count, Planned& plan) {
  const int64_t rows = weight.rows, cols = weight.cols;
  constexpr size_t kMost = std::min(op::Muon::kMostMatrices, op::Convert::kMostMembers / 2);
  for (size_t first = 0; first < count; first += kMost) {
    op::Muon muon{.settings = settings_value(), .rule = rule};
    op::Convert widen;
    for (size_t index = first; index < std::min(first + kMost, count); ++index) {
      op::ParameterSlice slice{plan.outside(rows, cols, weight.dtype),
                               plan.outside(rows, cols, weight.dtype)};
      if (weight.dtype != DType::f32) {
        slice.weights = slice.master;
        for (Value* value : {&slice.master, &slice.gradient}) {
          widen.members.push_back({*value, plan.graph.temporary(rows, cols, DType::f32)});
          *value = widen.members.back().to;
        }
      }
      muon.matrices.push_back({slice, plan.outside(rows, cols, DType::f32),
                               plan.outside(1, std::max(rows, cols), DType::f32)});
    }
    if (!widen.members.empty()) plan.graph.append(widen, {Phase::update});
    plan.graph.append(muon, {Phase::update});
  }
}

}  // namespace

TensorUpdate::TensorUpdate(Device& device, const Target& target, const ParameterGroup& group,
                           Value weight, size_t count)
    : device_(device) {
  Planned plan{Graph(target.compute_type())};
  if (group.muon) {
    plan_muon(*group.muon, weight, count, plan);
  } else {
    plan_rule(group.rule, weight, target, plan);
  }
  std::vector<bool> is_outside(plan.graph.buffer_count());
  for (const int32_t buffer : plan.buffers) is_outside[buffer] = true;
  Bindings bindings{.plan = plan_memory(plan.graph, target, is_outside)};
  bindings.outside.resize(is_outside.size());
  buffers_ = plan.buffers;
  nodes_ = plan.graph.nodes.size();
  program_ = device.compile(plan.graph, bindings);
}

int64_t TensorUpdate::scratch_bytes() const {
  return program_->bindings().plan.arena_bytes + settings_value().bytes();
}

void TensorUpdate::run(std::span<std::byte* const> addresses, std::byte* scratch,
                       const UpdateSettings& settings) {
  if (addresses.size() % buffers_.size() != 0)
    fail_run("an update got the wrong number of tensors");
  Bindings& bindings = program_->bindings();
  bindings.arena = scratch;
  bindings.regions[static_cast<size_t>(Region::io)] = scratch + bindings.plan.arena_bytes;
  device_.copy(bindings(settings_value()).data, &settings, sizeof(settings));
  for (auto next = addresses.begin(); next != addresses.end();) {
    for (const int32_t buffer : buffers_) bindings.outside[buffer] = *next++;
    program_->run_nodes(0, nodes_);
  }
}

}  // namespace stoker
