#include "runtime/check/lockstep.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "backend/cpu/cpu_device.h"
#include "compile/cost.h"
#include "runtime/check/gap.h"
#include "runtime/check/jitter.h"

namespace stoker {
namespace {

// Sound kernels keep within the tolerance itself, and broken ones miss it by far.
constexpr double kMargin = 3;
constexpr int kJitters = 16;
constexpr int64_t kAmpleElements = 1 << 20;

// Muon's iteration is slow on the CPU, and only a matrix of full rank averages out its rounding. So
// both sides get a small one with made-up gradients, unless there is no room for that.
bool make_up_matrix(op::Muon& muon, Engine& engine) {
  constexpr int64_t kRows = 192, kCols = 64;
  muon.matrices.resize(1);
  op::Muon::Matrix& matrix = muon.matrices.front();
  if (matrix.momentum.size() < kRows * kCols || matrix.variance.size() < kRows) return false;
  for (Value* value :
       {&matrix.slice.master, &matrix.slice.gradient, &matrix.slice.weights, &matrix.momentum}) {
    *value = value->view(0, kRows, kCols);
  }
  Random random(0);
  std::vector<float> values(kRows * kCols);
  for (const Value value : {matrix.slice.gradient, matrix.momentum}) {
    for (float& number : values) number = random.normal();
    engine.write(value, values);
  }
  return true;
}

// For an update, whose rows are alike and many.
void keep_first_rows(Body& body) {
  constexpr int64_t kRows = 2048;
  const auto is_whole = [&](const Sink& sink) {
    return sink.kind != Sink::Kind::store || sink.index || sink.to.rows != body.rows;
  };
  if (body.rows <= kRows || body.picks || std::ranges::any_of(body.sinks, is_whole) ||
      std::ranges::any_of(body.sources, &Source::shift)) {
    return;
  }
  for (Value* value : body.operands().all()) {
    if (value->rows == body.rows) *value = value->row_range(0, kRows);
  }
  body.rows = kRows;
}

// The smallest, as many as are quick.
void keep_some_members(op::QuantizeGroup& group) {
  std::ranges::stable_sort(group.members, {}, [](const auto& member) { return member.x.size(); });
  int64_t elements = 0;
  std::erase_if(group.members, [&](const auto& member) {
    const bool is_spare = elements > kAmpleElements;
    elements += member.x.size();
    return is_spare;
  });
}

// Pages that are never touched take no memory, so the host can mirror a model that it cannot hold.
Allocation sparse_memory(int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(start), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

class Lockstep {
 public:
  Lockstep(Engine& engine, const Schedule& schedule)
      : engine_(engine),
        gpu_(engine.device()),
        schedule_(schedule),
        alone_(schedule.graph),
        on_gpu_(engine.bindings()) {
    on_gpu_.plan = schedule.memory;
  }

  void run_on_gpu(size_t index, const KernelOp& op) {
    alone_.nodes = {schedule_.graph.nodes[index]};
    alone_.nodes.front().op = op;
    Bindings bindings = on_gpu_;
    bindings.plan.workspace_offsets = {bindings.plan.workspace_offsets[index]};
    bindings.plan.workspace_bytes = {bindings.plan.workspace_bytes[index]};
    gpu_.compile(alone_, bindings)->run_timed();
  }

  // Runs the node on both. Gives nothing if the CPU cannot take part.
  std::optional<KernelVerdict> check(size_t index) {
    const Node& node = schedule_.graph.nodes[index];
    KernelOp op = node.op;
    if (auto* sum = std::get_if<op::Sum>(&op); sum != nullptr && sum->x.size() > kAmpleElements) {
      sum->x = sum->x.view(0, 1, kAmpleElements);
    }
    auto* muon = std::get_if<op::Muon>(&op);
    const bool can_compare = muon == nullptr || make_up_matrix(*muon, engine_);
    KernelOp part = part_for_cpu(op);
    const Allocation mirror = can_compare ? make_mirror(part) : nullptr;
    if (!mirror) {
      run_on_gpu(index, op);
      return std::nullopt;
    }

    const Operands operands = operands_of(part);
    std::vector<Result> results = prepare(operands);
    run_on_cpu(part);
    for (Result& result : results) result.reference = mirrored(result.before.value);
    run_on_gpu(index, op);
    for (Result& result : results) {
      result.gap = gap_between(fetch(result.before.value), result.reference, result.start());
    }

    KernelVerdict verdict = judge(node, results);
    for (int number = 0; number < kJitters && !verdict.fault.empty(); ++number) {
      restore(operands, results);
      // Whatever made a NaN has had its verdict, and the two sides need not pass it on alike.
      const auto is_finite = [&](const Value* value) { return mirrored(*value).is_finite(); };
      if (number == 0 && !std::ranges::all_of(operands.reads, is_finite)) return std::nullopt;
      add_noise(Jitter(number), part, operands, results);
      verdict = judge(node, results);
    }
    return verdict;
  }

 private:
  struct Result {
    Snapshot before, reference;
    bool is_sum = false;
    Gap gap, noise;

    const Snapshot* start() const { return is_sum ? &before : nullptr; }
  };

  static KernelVerdict judge(const Node& node, const std::vector<Result>& results) {
    KernelVerdict verdict{node};
    for (const Result& result : results) {
      const Gap &gap = result.gap, &noise = result.noise;
      const double allowed = tolerance_of(node.op) * gap.size;
      const double error = gap.error / (kMargin * (allowed + noise.error));
      const double lean = gap.lean / (kMargin * (allowed + gap.chance + noise.error + noise.lean));
      // Where a jitter alone gives NaN, the share is 0 or NaN, and says nothing.
      const double share = std::fmax(error, lean);
      if (!(share > verdict.share)) continue;
      verdict.share = share;
      if (share <= 1) continue;
      const Value value = result.before.value;
      const double percent = 100 * std::max(gap.error, gap.lean) / gap.size;
      verdict.fault = fmt::format(
          "its {} result of {} x {} {}", name_of(value.dtype), value.rows, value.cols,
          std::isfinite(percent) ? fmt::format("differs from the CPU's by {:.3g}%", percent)
                                 : "holds NaN or infinity, and the CPU's does not");
    }
    return verdict;
  }

  // An op whose results are a part of `op`'s, and that reads no more than it must.
  KernelOp part_for_cpu(KernelOp op) {
    if (auto* rows = std::get_if<op::Rows>(&op)) keep_first_rows(rows->body);
    if (auto* group = std::get_if<op::QuantizeGroup>(&op)) keep_some_members(*group);
    if (auto* matmul = std::get_if<op::Matmul>(&op); matmul != nullptr && matmul->accumulate) {
      const int64_t m = std::clamp<int64_t>(kAmpleElements / matmul->n(), 1, matmul->m());
      matmul->a = matmul->transposes_a() ? matmul->a.col_range(0, m) : matmul->a.row_range(0, m);
      matmul->out = matmul->out.row_range(0, m);
    }
    for (Body* body : bodies_of(op)) {
      for (Source& source : body->sources) keep_indexed_rows(source.value, source.index);
      for (Sink& sink : body->sinks) keep_indexed_rows(sink.to, sink.keys);
    }
    return op;
  }

  void keep_indexed_rows(Value& table, Value index) {
    if (!index) return;
    std::vector<int32_t> rows(index.rows);
    gpu_.copy_rows(rows.data(), on_gpu_(index).data, index.rows, sizeof(int32_t),
                   index.pitch() * size_of(DType::i32));
    gpu_.synchronize();
    table.rows = std::min(table.rows, std::ranges::max(rows) + int64_t{1});
  }

  Allocation make_mirror(KernelOp& op) {
    // A disturbed op has more steps, so it may need the larger workspace.
    alone_.nodes = {{op}, {Jitter(0).disturbed(op)}};
    MemoryPlan& layout = on_cpu_.plan = plan_memory(alone_, cpu_->select_kernels({}));
    if (layout.workspace_bytes[1] > layout.workspace_bytes[0]) {
      layout.workspace_bytes[0] = layout.workspace_bytes[1];
      layout.workspace_offsets[0] = layout.workspace_offsets[1];
    }
    int64_t needed = layout.workspace_bytes[0];
    for (const Value* value : operands_of(op).all()) needed += 3 * span_bytes(*value);
    if (needed > host_bytes_ / 2) return nullptr;

    const RunPlan& plan = engine_.plan();
    Allocation memory = sparse_memory(plan.peak_bytes() - plan.arena_bytes + layout.arena_bytes);
    if (!memory) return nullptr;
    on_cpu_.arena = memory.get();
    for (size_t region = 0; region < kRegionCount; ++region) {
      on_cpu_.regions.at(region) = on_cpu_.arena;
      on_cpu_.arena += plan.region_bytes.at(region);
    }
    return memory;
  }

  // Brings the operands to the mirror.
  std::vector<Result> prepare(const Operands& operands) {
    for (const Value* value : operands.writes) {  // so that an element that is skipped shows
      const bool is_read = std::ranges::any_of(
          operands.reads, [&](const Value* read) { return read->buffer == value->buffer; });
      if (!is_read && value->stride == 0) gpu_.fill(on_gpu_(*value).data, 0xFF, value->bytes());
    }
    for (const Value* value : operands.reads) bring(*value);
    std::vector<Result> results;
    for (const Value* value : operands.writes) results.push_back({fetch(*value)});
    for (const Value* value : operands.updates) {
      results.push_back(
          {.before = fetch(*value),
           .is_sum = value->dtype == DType::f32 && !value->is_in(Region::fp8_scales)});
    }
    return results;
  }

  // Puts the mirror back as it was before the op.
  void restore(const Operands& operands, const std::vector<Result>& results) {
    for (const Value* value : operands.reads) bring(*value);
    for (const Result& result : results) {
      const Snapshot& before = result.before;
      std::memcpy(on_cpu_(before.value).data, before.bytes.data(), before.bytes.size());
    }
  }

  void add_noise(Jitter jitter, const KernelOp& op, const Operands& operands,
                 std::vector<Result>& results) {
    for (const Value* value : operands.reads) {
      const bool is_exact = value->is_in(Region::io) || value->is_in(Region::fp8_scales);
      if (!is_exact) jitter.disturb(on_cpu_(*value));
    }
    run_on_cpu(jitter.disturbed(op));
    for (Result& result : results) {
      const Gap gap = gap_between(mirrored(result.before.value), result.reference, result.start());
      result.noise.error = std::max(result.noise.error, gap.error);
      result.noise.lean = std::max(result.noise.lean, gap.lean);
    }
  }

  void run_on_cpu(const KernelOp& op) {
    alone_.nodes = {{op}};
    cpu_->compile(alone_, on_cpu_)->run();
  }

  void bring(Value value) {
    gpu_.copy(on_cpu_(value).data, on_gpu_(value).data, span_bytes(value));
    gpu_.synchronize();
  }
  Snapshot mirrored(Value value) const { return {value, on_cpu_(value).data}; }
  Snapshot fetch(Value value) {
    bring(value);
    return mirrored(value);
  }

  Engine& engine_;
  Device& gpu_;
  const Schedule& schedule_;
  Graph alone_;  // the schedule's temporaries, with one node
  std::unique_ptr<Device> cpu_ = open_cpu_device();
  int64_t host_bytes_ = cpu_->free_bytes();
  Bindings on_gpu_, on_cpu_;
};

}  // namespace

std::string signature_of(const Node& node, const Target& target) {
  std::string text = describe(node) + target.kernel_name(node.op) + target.source_of(node.op);
  KernelOp op = node.op;
  for (const Value* value : operands_of(op).all()) {
    text += fmt::format(" {}:{}x{}", name_of(value->dtype), value->rows, value->cols);
  }
  return text;
}

bool run_in_lockstep(Engine& engine, const Schedule& schedule, const Target& target,
                     std::vector<KernelVerdict>& verdicts) {
  engine.poison_arena();
  Lockstep lockstep(engine, schedule);
  std::set<std::string> seen;
  for (size_t index = 0; index < schedule.graph.nodes.size(); ++index) {
    const Node& node = schedule.graph.nodes[index];
    if (!seen.insert(signature_of(node, target)).second) {
      lockstep.run_on_gpu(index, node.op);
    } else if (std::optional<KernelVerdict> verdict = lockstep.check(index)) {
      verdict->kernel = target.kernel_name(node.op);
      verdicts.push_back(std::move(*verdict));
      if (!verdicts.back().fault.empty()) return false;
    }
  }
  return true;
}

}  // namespace stoker
