#include "runtime/call.h"

#include <algorithm>

#include "ir/heads.h"
#include "runtime/fp8_scaling.h"

namespace stoker {
namespace {

constexpr int64_t kScaleBytes = kFp8ScaleStride * size_of(DType::f32);

Fp8Scale& scale_at(std::byte* scales, int64_t site) {
  return *reinterpret_cast<Fp8Scale*>(scales + site * kScaleBytes);
}

std::byte*& region_of(Bindings& bindings, Region region) {
  return bindings.regions.at(static_cast<size_t>(region));
}

}  // namespace

KernelRequest kernels_for(const Outline& outline, int64_t length, bool deterministic) {
  constexpr HeadLayout kAnyHeads{1, 1, 64, 128};  // for an outline without attention
  KernelRequest request{.heads = kAnyHeads,
                        .window = std::max(length, kAnyHeads.length),
                        .deterministic = deterministic};
  const ir::Graph& graph = outline.graph;
  const std::vector<bool> live = graph.live();
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!live[id] || node.op != ir::Op::attention) continue;
    request.heads = head_layout(graph, node, length);
    request.window = std::min(request.window, node.b);
    request.document_mask |= node.in.size() > 3;
  }
  return request;
}

// The scales follow the arena.
int64_t scratch_bytes(const CallPlan& plan, const CallPlan::Pass& pass) {
  return pass.memory.arena_bytes + std::ssize(plan.fp8_sites) * kScaleBytes;
}

CompiledCall::CompiledCall(Device& device, const CallPlan& plan) : device_(device), plan_(plan) {
  if (const int64_t bytes = std::ssize(plan.tables) * size_of(DType::f32); bytes > 0) {
    tables_ = device.allocate(bytes);
    device.copy(tables_.get(), plan.tables.data(), bytes);
    device.synchronize();
  }
  if (!plan.fp8_sites.empty()) {
    host_scales_ = device.allocate_host(std::ssize(plan.fp8_sites) * kScaleBytes);
  }
  for (const Fp8Site& site : plan.fp8_sites) {
    next_scales_.push_back(first_fp8_scale(site.dtype, plan.tokens).scale);
  }
  device.prepare({&plan.forward.graph, &plan.backward.graph});
  forward_ = compile(plan.forward);
  backward_ = compile(plan.backward);
  // A cast that both passes share keeps the forward pass's scale.
  std::erase_if(backward_.sites,
                [&](int64_t site) { return std::ranges::count(forward_.sites, site) > 0; });
}

CompiledCall::Pass CompiledCall::compile(const CallPlan::Pass& planned) {
  Bindings bindings{.plan = planned.memory};
  bindings.outside.resize(planned.graph.buffer_count());
  region_of(bindings, Region::constants) = tables_.get();
  Pass pass{device_.compile(planned.graph, bindings), planned.graph.nodes.size()};
  for (size_t node = 0; node < pass.nodes; ++node) {
    KernelOp op = planned.graph.nodes[node].op;
    // A softmax's gradient has a known bound, so the host need not wait for the head.
    if (const auto* loss = std::get_if<op::CrossEntropy>(&op); loss != nullptr && loss->fp8) {
      const int64_t site = loss->fp8.scale.offset / kFp8ScaleStride;
      next_scales_[site] =
          adapt_fp8_scale({1, loss->gradient_scale}, plan_.fp8_sites[site].dtype).next.scale;
      continue;
    }
    for (const Value* value : operands_of(op).updates) {
      if (!value->is_in(Region::fp8_scales)) continue;
      pass.casts_end = node + 1;
      pass.sites.push_back(value->offset / kFp8ScaleStride);
    }
  }
  return pass;
}

std::vector<float> CompiledCall::forward(const CallMemory& memory) {
  std::vector<float> scales = next_scales_;
  run(forward_, memory, scales);
  return scales;
}

void CompiledCall::backward(const CallMemory& memory, std::vector<float> scales) {
  scales.resize(next_scales_.size());
  run(backward_, memory, scales);
}

std::vector<NodeTime> CompiledCall::time_last_pass() { return last_->program->run_timed(); }

// A pass whose scales prove poor runs again before anyone sees its results. The host waits only for
// the last cast, so the kernels after that keep the card busy while the caller goes on.
void CompiledCall::run(Pass& pass, const CallMemory& memory, std::vector<float>& scales) {
  const auto owned = [&](Owned kind, size_t number) {
    return memory.owned.at(static_cast<size_t>(kind)).at(number);
  };
  Bindings& bindings = pass.program->bindings();
  for (const auto& [buffer, kind, number, offset] : plan_.places) {
    bindings.outside[buffer] = owned(kind, number) + offset;
  }
  bindings.arena = memory.scratch;
  std::byte* device_scales = memory.scratch + bindings.plan.arena_bytes;
  region_of(bindings, Region::fp8_scales) = device_scales;
  region_of(bindings, Region::master) = owned(Owned::saved, 0);
  region_of(bindings, Region::weights) = owned(Owned::saved, 0) + plan_.master_bytes;
  last_ = &pass;
  if (scales.empty()) return pass.program->run_nodes(0, pass.nodes);

  // A poor scale can hide the values after it, so each try may mend only one.
  const int64_t bytes = std::ssize(scales) * kScaleBytes;
  for (size_t tries = 0; tries <= pass.sites.size(); ++tries) {
    for (const int64_t site : pass.sites) scales[site] = next_scales_[site];
    for (int64_t site = 0; site < std::ssize(scales); ++site) {
      scale_at(host_scales_.get(), site) = {scales[site], 0};
    }
    device_.copy(device_scales, host_scales_.get(), bytes);
    pass.program->run_nodes(0, pass.casts_end);
    device_.copy(host_scales_.get(), device_scales, bytes);
    device_.synchronize_before([&] { pass.program->run_nodes(pass.casts_end, pass.nodes); });
    if (!adapt_scales(pass)) return;
  }
}

// Returns whether any was poor.
bool CompiledCall::adapt_scales(const Pass& pass) {
  bool any_was_poor = false;
  for (const int64_t site : pass.sites) {
    const auto [next, was_poor] =
        adapt_fp8_scale(scale_at(host_scales_.get(), site), plan_.fp8_sites[site].dtype);
    next_scales_[site] = next.scale;
    any_was_poor |= was_poor;
  }
  return any_was_poor;
}

}  // namespace stoker
