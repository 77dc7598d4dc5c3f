#include "runtime/exchange.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

Schedule part_of(const Schedule& whole, size_t first, size_t end) {
  const auto keep = [&](auto& by_node) {
    by_node.erase(by_node.begin() + static_cast<ptrdiff_t>(end), by_node.end());
    by_node.erase(by_node.begin(), by_node.begin() + static_cast<ptrdiff_t>(first));
    by_node.shrink_to_fit();
  };
  Schedule part = whole;
  keep(part.graph.nodes);
  keep(part.memory.workspace_offsets);
  keep(part.memory.workspace_bytes);
  return part;
}

// The parts of a sparse gradient's slots that each rank's passes fill.
std::vector<Span> by_rank(const RunPlan& plan, Value slots) {
  const int64_t by_pass = slots.size() / plan.first_pass_of(plan.request.ranks);
  std::vector<Span> spans;
  for (int32_t rank = 0; rank < plan.request.ranks; ++rank) {
    const int64_t first = plan.first_pass_of(rank), end = plan.first_pass_of(rank + 1);
    spans.push_back({slots.offset + first * by_pass, (end - first) * by_pass, rank});
  }
  return spans;
}

// All that must be equal for the ranks' exchanges to pair up.
std::string outline_of(const RunPlan& plan) {
  std::string text = fmt::format("{} {} {}", size_of(plan.pass.graph.compute_type()),
                                 plan.request.micro_batch, plan.fp8_sites.size());
  for (const Bucket& bucket : plan.exchange.buckets) {
    for (const Span& span : bucket.spans) {
      text += fmt::format(" {}+{}@{}", span.first, span.size, span.owner);
    }
    text += ';';
  }
  return text;
}

}  // namespace

Exchange::Exchange(Ranks& ranks, Device& device, const RunPlan& plan, const Bindings& bindings)
    : ranks_(&ranks), device_(&device), plan_(&plan), bindings_(bindings) {
  if (!ranks.all_equal(outline_of(plan))) {
    fail_input(
        "the ranks planned the run differently; give them the same kind of device and the same "
        "build of stoker");
  }
  devices_own_ = device.connect(ranks.host());
  collective_ = devices_own_ ? devices_own_.get() : &ranks.host();
  for (size_t stage = 0; stage <= plan.earlier.size(); ++stage) {
    std::vector<Schedule>& parts = pass_parts_.emplace_back();
    size_t first = 0;
    for (const Bucket& bucket : plan.stage(stage).exchange.buckets) {
      parts.push_back(part_of(plan.stage(stage).pass, first, bucket.end_node));
      first = bucket.end_node;
    }
  }
}

void Exchange::sum_gradients(size_t stage, size_t part) {
  const RunPlan& plan = plan_->stage(stage);
  start("sum gradients", &Collective::sum, Region::gradients, plan.exchange.buckets[part].spans);
  if (part + 1 < plan.exchange.buckets.size()) return;
  for (const SparseGradient& gradient : plan.sparse) {
    start("share slots", &Collective::share, Region::io, by_rank(plan, gradient.rows));
    start("share slots", &Collective::share, Region::gradients, by_rank(plan, gradient.values));
  }
  collective_->finish();
}

void Exchange::share_updates() {
  share(Region::master, plan_->exchange.spans_of(0, plan_->weights.parameters.dense_size()),
        "share weights");
}

void Exchange::agree_on_amax(std::vector<float>& scales) {
  const std::vector<float> all = ranks_->gather(scales);
  std::copy_n(all.begin(), scales.size(), scales.begin());  // one order, whatever is NaN
  for (size_t i = 1; i < all.size(); i += kFp8ScaleStride) {
    float& amax = scales[i % scales.size()];
    amax = std::max(amax, all[i]);
  }
}

std::vector<double> Exchange::step_totals(float loss, float squared_norm) {
  const bool counts = plan_->exchange.is_sharded() || ranks_->leads();
  return ranks_->sum({loss, counts ? squared_norm : 0});
}

void Exchange::copy_leaders_state() {
  for (const Region region : {Region::master, Region::fp8_scales, Region::optimizer}) {
    const int64_t bytes = plan_->region_bytes.at(static_cast<size_t>(region));
    if (bytes == 0 || (region == Region::optimizer && plan_->exchange.is_sharded())) continue;
    share(region, {{0, bytes / kFloatBytes, 0}});
  }
  device_->synchronize();
}

void Exchange::assemble(const StateTensor& tensor) {
  ranks_->wait_for_all();  // a slow disk must not look like a hang
  if (tensor.held) {
    device_->copy(address(Region::gradients, tensor.value.offset + tensor.held_from),
                  bindings_(tensor.held).data, tensor.held.bytes());
  }
  share(Region::gradients, plan_->exchange.spans_of(tensor.value.offset, tensor.value.size()));
}

void Exchange::distribute(const StateTensor& tensor) {
  ranks_->wait_for_all();
  share(static_cast<Region>(tensor.value.buffer), {{tensor.value.offset, tensor.value.size(), 0}});
  if (tensor.held) {
    device_->copy(bindings_(tensor.held).data,
                  address(Region::gradients, tensor.value.offset + tensor.held_from),
                  tensor.held.bytes());
  }
}

bool Exchange::weights_agree() {
  const int64_t size = plan_->weights.parameters.padded_size();
  constexpr int64_t kPiece = 4 * kMiB;
  std::string bytes;
  bool agree = true;
  for (int64_t first = 0; first < size; first += kPiece) {
    bytes.resize(std::min(kPiece, size - first) * kFloatBytes);
    device_->copy(bytes.data(), address(Region::master, first), std::ssize(bytes));
    device_->synchronize();
    agree &= ranks_->all_equal(bytes);
  }
  return agree;
}

// Only exchanges with a name are timed.
void Exchange::start(const char* name, Operation operation, Region region,
                     const std::vector<Span>& spans) {
  std::vector<Stretch> stretches;
  int64_t bytes = 0;
  for (const Span& span : spans) {
    stretches.push_back({address(region, span.first), span.size * kFloatBytes, span.owner});
    bytes += stretches.back().bytes;
  }
  const bool timed = times_ != nullptr && name != nullptr;
  if (timed) collective_->stamp(times_->emplace_back(TimedExchange{name, bytes}).start);
  (collective_->*operation)(stretches);
  if (timed) collective_->stamp(times_->back().end);
}

void Exchange::share(Region region, const std::vector<Span>& spans, const char* name) {
  start(name, &Collective::share, region, spans);
  collective_->finish();
}

std::byte* Exchange::address(Region region, int64_t element) const {
  return bindings_.regions.at(static_cast<size_t>(region)) + element * kFloatBytes;
}

}  // namespace stoker
