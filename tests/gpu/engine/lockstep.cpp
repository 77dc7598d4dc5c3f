#include "gpu/engine/lockstep.h"

#include <fmt/format.h>

#include <cstring>
#include <numeric>

#include "backend/cpu/cpu_device.h"
#include "backend/cpu/formats.h"
#include "compile/cost.h"
#include "engine/runs.h"
#include "runtime/check/gap.h"

namespace stoker::testing {
namespace {

std::vector<double> numbers_in(const Tensor& tensor) {
  std::vector<double> numbers;
  std::vector<float> row(tensor.cols);
  for (int64_t first = 0; first < tensor.rows * tensor.pitch(); first += tensor.pitch()) {
    if (tensor.dtype == DType::i32) {
      numbers.insert(numbers.end(), tensor.as<int32_t>() + first,
                     tensor.as<int32_t>() + first + tensor.cols);
    } else if (tensor.dtype == DType::i64) {
      for (int64_t c = 0; c < tensor.cols; ++c) {
        numbers.push_back(static_cast<double>(tensor.as<int64_t>()[first + c] % 1000003));
      }
    } else {
      cpu::read_elements(tensor, first, tensor.cols, 1, row.data());
      numbers.insert(numbers.end(), row.begin(), row.end());
    }
  }
  return numbers;
}

double norm_of(const std::vector<double>& numbers) {
  return std::sqrt(std::inner_product(numbers.begin(), numbers.end(), numbers.begin(), 0.0));
}

// `before` is what an update started from, or empty. A sum whose terms cancel is judged against
// `terms`, the norm that it would have had otherwise.
std::string fault_in(const std::vector<double>& found, const std::vector<double>& truth,
                     const std::vector<double>& before, DType type, double tolerance,
                     double terms) {
  double excess = 0, norm = 0, overlap = 0, kept = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    const double start = before.empty() ? 0 : before[i];
    const double allowed = last_place(type) * std::max(std::abs(found[i]), std::abs(truth[i]));
    excess += std::pow(std::fdim(std::abs(found[i] - truth[i]), allowed), 2);
    norm += std::pow(truth[i] - start, 2);
    overlap += (truth[i] - start) * (found[i] - truth[i]);
    kept += start * start;
  }
  const bool is_integer = type == DType::i32 || type == DType::i64;
  const double reference = std::max(norm, terms * terms) + 1e-8 * kept + 1e-60;
  const double error = std::sqrt(excess / reference);
  // Single roundings may go either way, but not all the same way.
  const double lean = std::abs(overlap / reference);
  const double chance = last_place(type) / std::sqrt(static_cast<double>(truth.size()));
  if (is_integer ? excess == 0 : error <= tolerance && lean <= tolerance + chance) return "";
  return fmt::format("error {:.2g}, lean {:.2g}, norm {:.2g}", error, lean, std::sqrt(norm));
}

class Lockstep {
 public:
  Lockstep(Engine& engine, const Schedule& schedule, std::vector<std::string>& faults)
      : gpu_(engine.device()), schedule_(schedule), faults_(faults), on_gpu_(engine.bindings()) {
    on_gpu_.plan = schedule.memory;
    on_cpu_.plan = plan_memory(schedule.graph, cpu_->select_kernels({}));
    memory_.push_back(cpu_->allocate(on_cpu_.plan.arena_bytes));
    on_cpu_.arena = memory_.back().get();
    for (size_t region = 0; region < kRegionCount; ++region) {
      memory_.push_back(cpu_->allocate(engine.plan().region_bytes.at(region)));
      on_cpu_.regions.at(region) = memory_.back().get();
    }
  }

  void run() {
    for (size_t node = 0; node < schedule_.graph.nodes.size(); ++node) check(node);
  }

 private:
  void run_alone(Device& device, Bindings bindings, size_t node) const {
    Graph graph = schedule_.graph;
    graph.nodes = {graph.nodes[node]};
    bindings.plan.workspace_offsets = {bindings.plan.workspace_offsets[node]};
    bindings.plan.workspace_bytes = {bindings.plan.workspace_bytes[node]};
    device.compile(graph, bindings)->run();
    device.synchronize();
  }

  std::vector<double> fetched(Value value) {
    gpu_.copy(on_cpu_(value).data, on_gpu_(value).data, span_bytes(value));
    gpu_.synchronize();
    return numbers_in(on_cpu_(value));
  }

  // Attention's row sums multiply a matmul's rounded result by a side input. If the model
  // normalises attention's result, they are zero but for that rounding.
  double terms_of(const KernelOp& op, Value result) {
    // The mean of a centred row is zero but for f32's rounding of the row.
    if (const auto* rows = std::get_if<op::Rows>(&op); rows != nullptr && result.cols == 1) {
      constexpr double kShareOfRow = 1e-3;
      double largest = 0;
      for (const Sink& sink : rows->body.sinks) {
        if (sink.kind != Sink::Kind::store || sink.to.cols == 1 || sink.to.rows != result.rows)
          continue;
        largest = std::max(largest, norm_of(fetched(sink.to)) / std::sqrt(sink.to.cols));
      }
      return kShareOfRow * largest;
    }
    const auto* matmul = std::get_if<op::Matmul>(&op);
    const Sink* sums =
        matmul != nullptr ? matmul->body.find(Sink::Kind::store_transposed) : nullptr;
    if (sums == nullptr || sums->to != result) return 0;
    const Body& body = matmul->body;
    double gradient = 0, side = 0;
    for (const Sink& sink : body.sinks) {
      if (sink.kind != Sink::Kind::store || sink.to.cols != body.cols) continue;
      gradient = norm_of(fetched(sink.to));
    }
    for (const Source& source : body.sources) {
      if (source.value.dtype != DType::bf16 || source.value.cols != body.cols) continue;
      side = norm_of(fetched(source.value)) / std::sqrt(source.value.size());
    }
    return gradient * side;
  }

  void check(size_t index) {
    Node node = schedule_.graph.nodes[index];
    // Its bf16 iteration magnifies rounding in a gradient of low rank. tests/gpu/ops checks it.
    if (std::holds_alternative<op::Muon>(node.op)) return run_alone(gpu_, on_gpu_, index);
    const Operands operands = operands_of(node.op);
    for (const Value* value : operands.writes) {  // so that an element that is skipped shows
      const bool is_read = std::ranges::any_of(
          operands.reads, [&](const Value* read) { return read->buffer == value->buffer; });
      if (!is_read && value->stride == 0) gpu_.fill(on_gpu_(*value).data, 0xFF, value->bytes());
    }
    std::vector<Value> results;
    std::vector<std::vector<double>> before, truths;
    for (const Value* value : operands.reads) fetched(*value);
    for (const auto* role : {&operands.writes, &operands.updates}) {
      for (const Value* value : *role) {
        results.push_back(*value);
        before.push_back(fetched(*value));
        const bool adds = role == &operands.updates && value->dtype == DType::f32 &&
                          !value->is_in(Region::fp8_scales);
        if (!adds) before.back().clear();
      }
    }
    run_alone(*cpu_, on_cpu_, index);
    for (const Value& value : results) truths.push_back(numbers_in(on_cpu_(value)));
    run_alone(gpu_, on_gpu_, index);

    for (size_t number = 0; number < results.size(); ++number) {
      const Value value = results[number];
      std::vector<double> found = fetched(value);
      double tolerance = tolerance_of(node.op);
      if (value.is_in(Region::fp8_scales)) {  // the largest magnitude alone
        found.erase(found.begin());
        truths[number].erase(truths[number].begin());
        tolerance *= 2;
      }
      if (value.size() == 1) tolerance *= 30;  // a sum of everything mostly cancels
      const std::string fault = fault_in(found, truths[number], before[number], value.dtype,
                                         tolerance, terms_of(node.op, value));
      if (fault.empty()) continue;
      faults_.push_back(fmt::format("{}, result {}, {} ({}, {}): {}", describe(node), number,
                                    name_of(value.dtype), value.rows, value.cols, fault));
    }
  }

  Device& gpu_;
  const Schedule& schedule_;
  std::vector<std::string>& faults_;
  std::unique_ptr<Device> cpu_ = open_cpu_device();
  std::vector<Allocation> memory_;
  Bindings on_gpu_, on_cpu_;
};

}  // namespace

std::vector<std::string> faults_in_lockstep(Device& gpu, const PlanRequest& request) {
  Engine engine(gpu, plan_run(request, gpu.select_kernels(request.kernels())));
  randomize(engine);
  // This leaves the inputs, the FP8 scales and the update's settings in place.
  engine.compute_gradients(random_rows(request));
  engine.update({.schedule = 0.01F, .muon_momentum = 0.9F, .muon_decay = 0.1F});
  const RunPlan& plan = engine.plan();
  gpu.fill(engine.address(in_region(Region::gradients, DType::f32, 0, 0, 0)), 0,
           plan.weights.parameters.dense_size() * size_of(DType::f32));
  std::vector<std::string> faults;
  for (const Schedule* schedule :
       {&plan.pass, &plan.measure, &plan.evaluate, &plan.update, &plan.refresh}) {
    engine.poison_arena();
    Lockstep(engine, *schedule, faults).run();
  }
  return faults;
}

}  // namespace stoker::testing
