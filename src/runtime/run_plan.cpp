#include "runtime/run_plan.h"

#include <algorithm>
#include <cmath>

#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "ir/heads.h"
#include "ir/rewriter.h"
#include "model/captured.h"
#include "model/gpu_sizes.h"
#include "runtime/conversation_graph.h"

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

bool draws_random_numbers(const ir::Graph& model) {
  for (ir::Id id = 0; id < model.size(); ++id) {
    if (model[id].op == ir::Op::input && model[id].a == kSeedInput) return true;
  }
  return false;
}

IoValues lay_out_io(int64_t tokens, const TracedModel& model, bool conversations, int64_t& bytes) {
  const auto next = [&](DType dtype, int64_t rows) {
    const Value value = in_region(Region::io, dtype, bytes / size_of(dtype), rows, 1);
    bytes += round_up(value.bytes(), 256);
    return value;
  };
  return {next(DType::i32, tokens),
          next(DType::i32, tokens),
          next(DType::f32, tokens),
          next(DType::f32, 2),
          next(DType::f32, sizeof(UpdateSettings) / sizeof(float)),
          draws_random_numbers(model.graph) ? next(DType::i32, tokens) : Value{},
          conversations ? next(DType::i32, tokens) : Value{},
          conversations ? next(DType::f32, tokens) : Value{},
          model.parameters.tables().empty() ? Value{} : next(DType::i32, 1)};
}

Frame frame_of(const RunPlan& plan) {
  const IoValues& io = plan.io;
  std::vector<Value> bound{io.tokens, io.targets, io.seeds};
  if (io.starts) bound.insert(bound.end(), {io.starts, io.loss_weights});
  bound.push_back(io.row_loss);
  return {.tokens = io.tokens.rows,
          .length = plan.request.length,
          .bound = std::move(bound),
          .fuse = plan.request.fuse};
}

// Adds what only the compiled graph shows: which work runs twice, and which in FP8.
void count_compiled_flops(const ir::Graph& graph, int64_t length, FlopCounts& flops) {
  const std::vector<bool> live = graph.live();
  std::map<std::string, int64_t> vocabs;  // by the name of a head's matmuls
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == ir::Op::cross_entropy) vocabs[graph[graph[id].in[0]].name] = graph[id].a;
  }
  double repeated = 0;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    const bool is_repeated = node.origin.phase == Phase::recompute;
    if (live[id] && is_repeated && node.op == ir::Op::attention) {
      repeated += attention_flops(graph[node.in[0]].shape.cols + node.shape.cols, length, node.b);
    }
    if (!live[id] || node.op != ir::Op::matmul) continue;
    const bool is_weight = node.shape.rows != ir::kTokens;
    const ir::Shape weight = is_weight ? node.shape : graph[node.in[1]].shape;
    const int64_t work =
        2 * weight.cols * (vocabs.contains(node.name) ? vocabs[node.name] : weight.rows);
    if (is_repeated) flops.hardware += work;
    if (node.in_fp8) flops.hardware_fp8 += work;
    if (node.in_fp8 && !is_repeated) flops.model_fp8 += work;
  }
  flops.hardware += std::llround(repeated);
}

void plan_training(RunPlan& plan, const ir::Graph& model, const Target& target) {
  const PlanRequest& request = plan.request;
  Frame frame = frame_of(plan);
  frame.loss_scale = 1 / static_cast<float>(request.step_sequences * request.length);
  Graph pass = compile_training(model, frame, {*request.recompute, request.fp8, request.fp8_head},
                                target, plan.ir);
  pass.append(op::Sum{plan.io.row_loss, plan.io.totals.row_range(0, 1)},
              {Phase::backward, -1, "loss"});
  const Parameters& parameters = plan.weights.parameters;
  const Value gradients = in_region(Region::gradients, DType::f32, 0, 1, parameters.dense_size());
  plan.bytes_of(Region::gradients) = gradients.bytes();
  plan.sparse = make_gradients_sparse(pass, parameters, plan.io.pass,
                                      request.step_sequences / request.micro_batch,
                                      plan.bytes_of(Region::gradients), plan.bytes_of(Region::io));
  plan.fp8_sites = frame.fp8_sites;
  count_compiled_flops(plan.ir, request.length, plan.flops);
  plan.pass = schedule(std::move(pass), target);

  std::optional<OwnedRange> owned;
  if (request.ranks > 1) {
    std::vector<int64_t> cuts;
    if (request.zero) {
      cuts = zero_cuts(parameters, *request.optim, request.model, request.ranks);
      owned = {cuts[request.rank], cuts[request.rank + 1]};
    }
    plan.exchange = plan_exchange(plan.pass.graph, parameters, cuts);
  }

  Graph measure(target.compute_type());
  const Value summed =
      owned ? gradients.view(owned->first, 1, owned->end - owned->first) : gradients;
  if (summed.size() > 0) {
    measure.append(op::Sum{summed, plan.io.totals.row_range(1, 1), true},
                   {Phase::update, -1, "grad_norm"});
  }
  for (const SparseGradient& gradient : plan.sparse) {
    append_merge(measure, gradient);
    // Every rank has all of it, and owners' norms are added up.
    if (owned && request.rank > 0) continue;
    append_squared_norm(measure, gradient, plan.io.totals.row_range(1, 1));
  }
  plan.measure = schedule(std::move(measure), target);

  Graph update(target.compute_type());
  plan.optimizer = append_update(update, target, parameters, *request.optim, request.model,
                                 plan.io.settings, owned, plan.sparse);
  plan.update = schedule(std::move(update), target);
  if (request.optim->average > 0) {
    Graph average(target.compute_type());
    append_average(average, target, parameters, plan.io.settings, owned, plan.optimizer);
    plan.average = schedule(std::move(average), target);
  }

  plan.bytes_of(Region::optimizer) = plan.optimizer.size * size_of(DType::f32);
  plan.bytes_of(Region::fp8_scales) =
      std::ssize(plan.fp8_sites) * kFp8ScaleStride * size_of(DType::f32);
}

// Region::weights from Region::master.
Graph refresh_of(int64_t size, const Target& target) {
  constexpr int64_t kCols = Parameters::kAlignment;
  ir::Graph graph;
  const ir::Id master = graph.add({.op = ir::Op::input, .shape = {ir::kTokens, kCols}});
  graph.roots = {graph.add({ir::Op::output, {master}, {ir::kTokens, kCols}, 1})};
  const Frame frame{
      .tokens = size / kCols,
      .bound = {in_region(Region::master, DType::f32, 0, size / kCols, kCols),
                in_region(Region::weights, target.compute_type(), 0, size / kCols, kCols)}};
  Graph refresh(target.compute_type());
  compile_into(refresh, graph, frame, target);
  return refresh;
}

ir::Graph evaluated_graph(const PlanRequest& request) {
  const ir::Graph graph = trace_for_evaluation(request.model).graph;
  return request.conversations ? for_conversations(graph) : graph;
}

// `request` has its micro-batch and recomputation decided.
RunPlan plan_exactly(const PlanRequest& request, const TracedModel& model, const Target& target) {
  const DType compute_type = target.compute_type();
  RunPlan plan{request, weights_of(model, request.model, compute_type)};
  plan.io = lay_out_io(request.micro_batch * request.length, model, request.conversations,
                       plan.bytes_of(Region::io));
  plan.flops = count_flops(model.graph, request.length);
  plan.ir = model.graph;
  if (request.optim) plan_training(plan, model.graph, target);
  const ir::Graph evaluated = request.model.captured ? evaluated_graph(request) : model.graph;
  plan.evaluate = schedule(compile_forward(evaluated, frame_of(plan), target), target);

  const int64_t size = plan.weights.parameters.padded_size();
  const Value master = in_region(Region::master, DType::f32, 0, 1, size);
  plan.bytes_of(Region::master) = master.bytes();
  if (compute_type != DType::f32) {
    plan.refresh = schedule(refresh_of(size, target), target);
    if (plan.exchange.is_sharded()) {
      plan.refresh_dense = schedule(refresh_of(model.parameters.dense_size(), target), target);
    }
    plan.bytes_of(Region::weights) = size * size_of(compute_type);
  }
  plan.bytes_of(Region::constants) = std::ssize(plan.ir.tables) * size_of(DType::f32);

  for (int64_t& bytes : plan.region_bytes) bytes = round_up(bytes, 256);
  for (const Schedule* one :
       {&plan.pass, &plan.measure, &plan.update, &plan.evaluate, &plan.refresh, &plan.average}) {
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

TracedModel with_windows_halved(const TracedModel& model, int64_t times, int64_t length) {
  ir::Rewriter rewriter(model.graph);
  ir::Graph graph = rewriter.run([&](ir::Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op == ir::Op::attention) node.b = std::min(node.b, length) >> times;
    return make(rewriter.to, node);
  });
  return {std::move(graph), model.parameters};
}

void plan_earlier_stages(RunPlan& plan, const TracedModel& model, const Target& target) {
  const PlanRequest& last = plan.request;
  for (int64_t left = std::max(last.batch_doublings, last.window_doublings); left > 0; --left) {
    PlanRequest request = last;
    request.step_sequences >>= std::min(left, last.batch_doublings);
    request.micro_batch = 0;
    require_a_pass_for_each_rank(request);
    request.micro_batch = last.micro_batch;
    while (request.micro_batch > 1 && (request.step_sequences % request.micro_batch != 0 ||
                                       !deals_evenly(request, request.micro_batch))) {
      --request.micro_batch;
    }
    const int64_t halvings = std::min(left, last.window_doublings);
    RunPlan stage =
        plan_exactly(request, with_windows_halved(model, halvings, last.length), target);
    if (stage.fp8_sites.size() != plan.fp8_sites.size()) {
      fail_input(
          "the first steps, of {} tokens, cannot use FP8 as the later ones do; make "
          "train.sequence_length a multiple of 16, or set train.batch_doublings=0",
          request.step_sequences * request.length);
    }
    plan.arena_bytes = std::max(plan.arena_bytes, stage.arena_bytes);
    for (size_t region = 0; region < plan.region_bytes.size(); ++region) {
      plan.region_bytes[region] = std::max(plan.region_bytes[region], stage.region_bytes[region]);
    }
    plan.earlier.push_back(std::move(stage));
  }
}

// Whether that much smaller a pass than `tried` could fit. Activations shrink at most in
// proportion, give or take how well they pack.
bool may_fit(const RunPlan& tried, int64_t micro_batch) {
  constexpr double kPacking = 0.8;
  const double share =
      static_cast<double>(micro_batch) / static_cast<double>(tried.request.micro_batch);
  const int64_t by_pass = tried.arena_bytes + tried.region_bytes[static_cast<size_t>(Region::io)];
  const int64_t left = tried.request.memory_bytes - (tried.peak_bytes() - by_pass);
  return kPacking * share * static_cast<double>(by_pass) <= static_cast<double>(left);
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
  validate(model);
  KernelRequest request{.attention = portable && attention == "auto" ? "portable" : attention,
                        .heads = {model.heads, model.kv_heads, model.head_size, length},
                        .window = length,
                        .deterministic = deterministic,
                        .portable = portable};
  // One kernel serves every attention, and is tried with the last one's heads.
  const ir::Graph graph = trace(model).graph;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (node.op != ir::Op::attention) continue;
    request.heads = head_layout(graph, node, length);
    request.window = std::min(request.window, std::min(node.b, length) >> window_doublings);
    request.document_mask |= conversations || node.in.size() > 3;
  }
  return request;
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
  TracedModel model = trace(request.model);
  if (request.conversations) model.graph = for_conversations(model.graph);
  PlanRequest attempt = request;
  RunPlan plan;
  for (const Recompute level : levels) {
    attempt.recompute = level;
    for (const int64_t size : sizes) {
      const bool is_last = level == levels.back() && size == sizes.back();
      if (size != sizes.front() && !is_last && !may_fit(plan, size)) continue;
      attempt.micro_batch = size;
      plan = plan_exactly(attempt, model, target);
      if (request.optim) plan_earlier_stages(plan, model, target);
      if (request.memory_bytes == 0 || plan.peak_bytes() <= request.memory_bytes) return plan;
    }
  }
  refuse(request, plan);
}

}  // namespace stoker
