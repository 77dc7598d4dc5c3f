#include "report/gemm_benchmark.h"

#include <fmt/format.h>

#include <chrono>
#include <set>

#include "compile/cost.h"
#include "core/error.h"
#include "core/random.h"
#include "train/setup.h"

namespace stoker {
namespace {

// Two layers have every kind of matmul, and these are the peers' micro-batches.
Config config_of(const GemmBenchOptions& options, const char* precision) {
  const std::map<std::string, int64_t> tokens{
      {"autoresearch", 262144}, {"gpt2", 65536}, {"llama", 32768}};
  if (!tokens.contains(options.model)) {
    fail_input("--model: '{}' is not known. Use one of: autoresearch, gpt2, llama", options.model);
  }
  Config config = Settings::from_arguments(
                      {options.model, "model.layers=2", "model.init=normal", "train.recompute=none",
                       fmt::format("train.batch_tokens={}", tokens.at(options.model)),
                       fmt::format("train.precision={}", precision),
                       fmt::format("train.device=cuda:{}", options.gpu)})
                      .resolve();
  config.train.micro_batch = config.train.step_sequences();
  return config;
}

// The product alone, into Region::cache. cuBLASLt has one layout in FP8, which costs it the same.
op::Matmul bare_product(const op::Matmul& op) {
  const int64_t m = op.m(), n = op.n() * op.products(), k = op.k();
  op::Matmul bare = op;
  bare.body = {};
  bare.second_b = {};
  if (is_fp8(op.a.dtype) || op.second_b) {
    bare.layout = MatmulLayout::nt;
    bare.a = op.a.view(0, m, k);
    bare.b = op.b.view(0, n, k);
  }
  bare.out = in_region(Region::cache, op.accumulate ? DType::f32 : DType::bf16, 0, m, n);
  return bare;
}

// Runs a pass one kernel at a time.
class Stepper {
 public:
  explicit Stepper(Engine& engine) : engine_(&engine), bindings_(engine.bindings()) {}

  std::unique_ptr<Program> program(size_t index, const KernelOp& op) {
    const Schedule& pass = engine_->plan().pass;
    Graph graph = pass.graph;
    graph.nodes = {{op}};
    bindings_.plan = {pass.memory.buffer_offsets,
                      {pass.memory.workspace_offsets[index]},
                      {pass.memory.workspace_bytes[index]}};
    return engine_->device().compile(graph, bindings_);
  }

  // Launches follow each other without a pause, so the power limit sets the clock.
  double milliseconds(size_t index, const op::Matmul& op, MatmulChoice choice, double seconds) {
    constexpr int kBurst = 20;
    Device& device = engine_->device();
    KernelRequest request = engine_->plan().request.kernels();
    request.matmul = choice;
    const std::string able = device.select_kernels(request).kernel_name(op);
    if (able.find(choice == MatmulChoice::hopper ? "hopper" : "cublaslt") == std::string::npos)
      return 0;

    const Allocation result = device.allocate(op.out.is_in(Region::cache) ? op.out.bytes() : 256);
    bindings_.regions.at(static_cast<size_t>(Region::cache)) = result.get();
    const std::unique_ptr<Program> launch = program(index, op);
    launch->run();
    device.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int launches = kBurst;; launches += kBurst) {
      for (int count = 0; count < kBurst; ++count) launch->run();
      device.synchronize();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (taken.count() >= seconds) return 1000 * taken.count() / launches;
    }
  }

 private:
  Engine* engine_;
  Bindings bindings_;
};

void time_pass(Engine& engine, const char* precision, double seconds,
               const std::function<void(const GemmBenchRow&)>& report) {
  const PlanRequest& request = engine.plan().request;
  Random random(0);
  std::vector<int32_t> rows(request.step_sequences * (request.length + 1));
  for (int32_t& token : rows) token = static_cast<int32_t>(random.below(request.model.vocab));
  engine.initialize(0);
  engine.compute_gradients(rows);

  Stepper stepper(engine);
  std::set<std::string> seen;
  const std::vector<Node>& nodes = engine.plan().pass.graph.nodes;
  for (size_t index = 0; index < nodes.size(); ++index) {
    const auto* op = std::get_if<op::Matmul>(&nodes[index].op);
    const std::string name = describe(nodes[index]);
    if (op != nullptr && seen.insert(name).second) {
      const size_t plus = name.find('+');
      report({nodes[index].label, precision,
              plus == std::string::npos ? "none" : name.substr(plus + 1), op->m(),
              op->n() * op->products(), op->k(),
              stepper.milliseconds(index, *op, MatmulChoice::hopper, seconds),
              stepper.milliseconds(index, bare_product(*op), MatmulChoice::cublas, seconds)});
    }
    stepper.program(index, nodes[index].op)->run();
    engine.device().synchronize();
  }
}

}  // namespace

void bench_gemm(const GemmBenchOptions& options,
                const std::function<void(const GemmBenchRow&)>& report) {
  for (const char* precision : {"bf16", "fp8"}) {
    Runtime runtime(config_of(options, precision), Purpose::training);
    time_pass(runtime.engine(), precision, options.seconds, report);
    if (!runtime.device().card().value().has_fp8()) return;
  }
}

}  // namespace stoker
