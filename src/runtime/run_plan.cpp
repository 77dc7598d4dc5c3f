#include "runtime/run_plan.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/cost.h"
#include "model/decoder.h"

namespace stoker {
namespace {

// A pass with more elements than this in its residual stream takes more memory and is no faster.
constexpr int64_t kAmpleGpuPass = int64_t{1} << 27;
constexpr int64_t kAmpleCpuPass = int64_t{1} << 20;
// Row numbers are stored as 32-bit integers.
constexpr int64_t kMostPassTokens = int64_t{1} << 26;

Schedule schedule(Graph graph, const Target& target) {
  MemoryPlan memory = plan_memory(graph, target);
  return {std::move(graph), std::move(memory)};
}

IoValues lay_out_io(int64_t tokens, int64_t& bytes) {
  const auto next = [&](DType dtype, int64_t rows) {
    const Value value = in_region(Region::io, dtype, bytes / size_of(dtype), rows, 1);
    bytes += round_up(value.bytes(), 256);
    return value;
  };
  return {next(DType::i32, tokens), next(DType::i32, tokens), next(DType::f32, tokens),
          next(DType::f32, 2), next(DType::f32, sizeof(UpdateSettings) / sizeof(float))};
}

Graph forward_with_loss(const RunPlan& plan, const Target& target) {
  const ModelConfig& model = plan.request.model;
  Graph graph(target.compute_type());
  const Value x = decoder(graph, model, plan.weights, plan.io.tokens, plan.request.length);
  graph.head_loss(x, plan.weights.head, plan.io.targets, plan.io.row_loss, model.vocab,
                  static_cast<float>(model.logit_cap));
  return graph;
}

// Adds what only the finished graph shows: which work runs twice, and which in FP8.
void count_graph_flops(const Graph& graph, const RunPlan& plan, FlopCounts& flops) {
  const ModelConfig& model = plan.request.model;
  double repeated = 0;
  double fp8 = 0;
  double repeated_fp8 = 0;
  for (const Node& node : graph.nodes) {
    const Cost cost = cost_of(node.op);
    double per_token = cost.flops / static_cast<double>(plan.io.tokens.rows);
    if (node.layer < 0) {
      per_token *= static_cast<double>(model.vocab) / static_cast<double>(model.padded_vocab());
    }
    if (node.phase == Phase::recompute) repeated += per_token;
    if (cost.fp8) (node.phase == Phase::recompute ? repeated_fp8 : fp8) += per_token;
  }
  flops.hardware += std::llround(repeated);
  flops.model_fp8 = std::llround(fp8);
  flops.hardware_fp8 = std::llround(fp8 + repeated_fp8);
}

void plan_training(RunPlan& plan, const Target& target) {
  const PlanRequest& request = plan.request;
  Graph pass = forward_with_loss(plan, target);
  differentiate(pass, 1 / static_cast<float>(request.step_sequences * request.length));
  pass.append(op::Sum{plan.io.row_loss, plan.io.totals.row_range(0, 1)}, "loss");
  chunk_loss(pass, target);
  recompute(pass, *request.recompute);
  if (request.fp8) plan.fp8_sites = convert_to_fp8(pass, target, request.fp8_head);
  if (request.fuse) fuse(pass, target);
  count_graph_flops(pass, plan, plan.flops);
  plan.pass = schedule(std::move(pass), target);

  std::optional<OwnedRange> owned;
  if (request.ranks > 1) {
    const Parameters& parameters = plan.weights.parameters;
    std::vector<int64_t> cuts;
    if (request.zero) {
      cuts = zero_cuts(parameters, *request.optim, request.ranks);
      owned = {cuts[request.rank], cuts[request.rank + 1]};
    }
    plan.exchange = plan_exchange(plan.pass.graph, parameters, cuts);
  }

  const Value gradients =
      in_region(Region::gradients, DType::f32, 0, 1, plan.weights.parameters.padded_size());
  Graph measure(target.compute_type());
  measure.enter(Phase::update, -1);
  const Value summed =
      owned ? gradients.view(owned->first, 1, owned->end - owned->first) : gradients;
  if (summed.size() > 0) {
    measure.append(op::Sum{summed, plan.io.totals.row_range(1, 1), true}, "grad_norm");
  }
  plan.measure = schedule(std::move(measure), target);

  Graph update(target.compute_type());
  plan.optimizer = append_update(update, plan.weights.parameters, *request.optim, request.model,
                                 plan.io.settings, owned);
  plan.update = schedule(std::move(update), target);

  plan.bytes_of(Region::gradients) = gradients.bytes();
  plan.bytes_of(Region::optimizer) = plan.optimizer.size * size_of(DType::f32);
  plan.bytes_of(Region::fp8_scales) =
      std::ssize(plan.fp8_sites) * kFp8ScaleStride * size_of(DType::f32);
}

// `request` has its micro-batch and recomputation decided.
RunPlan plan_exactly(const PlanRequest& request, const Target& target) {
  const DType compute_type = target.compute_type();
  RunPlan plan{request, declare_weights(request.model, compute_type)};
  plan.io = lay_out_io(request.micro_batch * request.length, plan.bytes_of(Region::io));
  plan.flops = count_flops(request.model, request.length);
  if (request.optim) plan_training(plan, target);

  Graph evaluate = forward_with_loss(plan, target);
  chunk_loss(evaluate, target);
  if (request.fuse) fuse(evaluate, target);
  plan.evaluate = schedule(std::move(evaluate), target);

  const int64_t size = plan.weights.parameters.padded_size();
  const Value master = in_region(Region::master, DType::f32, 0, 1, size);
  plan.bytes_of(Region::master) = master.bytes();
  if (compute_type != DType::f32) {
    Graph refresh(compute_type);
    refresh.append(op::Cast{master, in_region(Region::weights, compute_type, 0, 1, size)});
    plan.refresh = schedule(std::move(refresh), target);
    plan.bytes_of(Region::weights) = size * size_of(compute_type);
  }
  if (uses_rotary_table(request.model)) {
    plan.bytes_of(Region::constants) =
        request.length * request.model.head_size * size_of(DType::f32);
  }

  for (int64_t& bytes : plan.region_bytes) bytes = round_up(bytes, 256);
  for (const Schedule* one :
       {&plan.pass, &plan.measure, &plan.update, &plan.evaluate, &plan.refresh}) {
    plan.arena_bytes = std::max(plan.arena_bytes, one->memory.arena_bytes);
  }
  return plan;
}

// Whether the busiest rank has at most a sixteenth more to do than it must.
bool deals_evenly(const PlanRequest& request, int64_t micro_batch) {
  const int64_t passes = request.step_sequences / micro_batch;
  const int64_t least = ceil_div(request.step_sequences, request.ranks);
  return passes >= request.ranks &&
         ceil_div(passes, request.ranks) * micro_batch <= least + least / 16;
}

void require_a_pass_for_each_rank(const PlanRequest& request) {
  const int64_t micro_batch = std::max<int64_t>(request.micro_batch, 1);
  if (request.step_sequences / micro_batch >= request.ranks) return;
  fail_input(
      "a step's {} sequences are too few for {} ranks at micro-batch {}; raise train.batch_tokens, "
      "{}or use fewer ranks",
      request.step_sequences, request.ranks, micro_batch,
      micro_batch > 1 ? "lower train.micro_batch, " : "");
}

// Largest first.
std::vector<int64_t> micro_batches_to_try(const PlanRequest& request, const Target& target) {
  if (request.micro_batch > 0) {
    if (request.step_sequences % request.micro_batch != 0) {
      fail_input(
          "train.micro_batch is {}, which does not divide the {} sequences of a step; choose a "
          "divisor, or leave it unset",
          request.micro_batch, request.step_sequences);
    }
    if (request.micro_batch > kMostPassTokens / request.length) {
      fail_input("train.micro_batch is {}, which makes a pass of over {} tokens; lower it",
                 request.micro_batch, kMostPassTokens);
    }
    return {request.micro_batch};
  }
  const int64_t ample = target.compute_type() == DType::f32 ? kAmpleCpuPass : kAmpleGpuPass;
  const int64_t most = ample / (request.length * std::max<int64_t>(request.model.width, 64));
  std::vector<int64_t> sizes;
  for (int64_t size = std::clamp<int64_t>(most, 1, request.step_sequences); size > 0; --size) {
    if (request.step_sequences % size == 0 && deals_evenly(request, size)) sizes.push_back(size);
  }
  return sizes;
}

// The GPU's kernels move 16 bytes at a time.
void validate_for_gpu(const ModelConfig& model) {
  for (const auto& [key, size] :
       {std::pair{"width", model.width},
        {"hidden", model.hidden},
        {"gate_channels", model.value_embeddings ? model.gate_channels : 0}}) {
    if (size % 8 == 0) continue;
    fail_input("model.{} is {}, but a GPU needs a multiple of 8; try {}, or train.device=cpu", key,
               size, round_up(size, 8));
  }
}

[[noreturn]] void refuse(const PlanRequest& asked, const RunPlan& smallest) {
  const auto gib = [](int64_t bytes) { return static_cast<double>(bytes) / kGiB; };
  std::string fix;
  if (asked.micro_batch > 1) fix += "leave train.micro_batch unset, ";
  if (asked.optim && asked.recompute && asked.recompute != Recompute::layers) {
    fix += "leave train.recompute unset, ";
  }
  fail_input(
      "the run needs {:.3f} GiB of memory at micro-batch {} ({:.3f} for parameters and their "
      "state, "
      "{:.3f} for activations), but only {:.3f} GiB may be used. To fit it, {}lower model.layers, "
      "model.width or model.context, raise train.memory_gib if it is set, or use a larger device",
      gib(smallest.peak_bytes()), smallest.request.micro_batch,
      gib(smallest.peak_bytes() - smallest.arena_bytes), gib(smallest.arena_bytes),
      gib(asked.memory_bytes), fix);
}

}  // namespace

KernelRequest PlanRequest::kernels() const {
  int64_t window = length;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    window = std::min(window, model.window_of(layer));
  }
  return {.attention = attention,
          .heads = {model.heads, model.kv_heads, model.head_size, length},
          .window = window,
          .document_mask = model.document_separator >= 0,
          .deterministic = deterministic};
}

int64_t RunPlan::first_pass_of(int32_t rank) const {
  const int64_t passes = request.step_sequences / request.micro_batch;
  return passes / request.ranks * rank + std::min<int64_t>(passes % request.ranks, rank);
}

int64_t RunPlan::peak_bytes() const {
  int64_t total = arena_bytes;
  for (const int64_t bytes : region_bytes) total += bytes;
  return total;
}

RunPlan plan_run(const PlanRequest& request, const Target& target) {
  validate(request.model);
  if (target.compute_type() != DType::f32) validate_for_gpu(request.model);
  if (request.length < 1 || request.length > request.model.context || request.step_sequences < 1) {
    fail_input("a step needs at least one sequence, of between 1 and model.context ({}) tokens",
               request.model.context);
  }
  require_a_pass_for_each_rank(request);
  std::vector levels{request.recompute.value_or(Recompute::none)};
  if (request.optim && !request.recompute) {
    levels.insert(levels.end(), {Recompute::activations, Recompute::layers});
  }
  const std::vector<int64_t> sizes = micro_batches_to_try(request, target);

  // A smaller micro-batch costs less time than recomputation does, so it is tried first.
  PlanRequest attempt = request;
  RunPlan plan;
  for (const Recompute level : levels) {
    attempt.recompute = level;
    for (const int64_t size : sizes) {
      attempt.micro_batch = size;
      plan = plan_exactly(attempt, target);
      if (request.memory_bytes == 0 || plan.peak_bytes() <= request.memory_bytes) return plan;
    }
  }
  refuse(request, plan);
}

}  // namespace stoker
