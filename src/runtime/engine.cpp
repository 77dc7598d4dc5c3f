#include "runtime/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/random.h"
#include "core/token_marks.h"
#include "runtime/fp8_scaling.h"

namespace stoker {
namespace {

constexpr int64_t kTokenBytes = sizeof(int32_t);

// A wrong scale can hide what lies downstream of it, so one repeat may not be enough.
constexpr int kMostFp8Repeats = 4;

}  // namespace

Engine::Engine(Device& device, RunPlan plan, Ranks& ranks)
    : device_(&device),
      ranks_(&ranks),
      plan_(std::move(plan)),
      memory_(device.allocate(plan_.peak_bytes())),
      stage_(plan_.earlier.size()),
      evaluate_{&plan_.evaluate},
      refresh_{&plan_.refresh},
      refresh_dense_{&plan_.refresh_dense},
      average_{&plan_.average},
      pass_numbers_(plan_.request.step_sequences) {
  std::iota(pass_numbers_.begin(), pass_numbers_.end(), 0);
  std::byte* next = memory_.get();
  for (int32_t region = 0; region < kRegionCount; ++region) {
    bindings_.regions.at(region) = next;
    next += plan_.region_bytes.at(region);
  }
  bindings_.arena = next;
  device.fill(memory_.get(), 0, next - memory_.get());

  const std::vector<float>& constants = plan_.ir.tables;
  write(in_region(Region::constants, DType::f32, 0, 1, std::ssize(constants)), constants);

  std::vector<float> scales;
  for (const Fp8Site& site : plan_.fp8_sites) {
    const Fp8Scale first =
        first_fp8_scale(site.dtype, plan_.request.step_sequences * plan_.request.length);
    scales.insert(scales.end(), {first.scale, first.amax});
    scales.resize(round_up(std::ssize(scales), kFp8ScaleStride));
  }
  write(fp8_scales(), scales);

  if (ranks.count() > 1) exchange_ = std::make_unique<Exchange>(ranks, device, plan_, bindings_);
  std::vector<const Graph*> graphs{&plan_.evaluate.graph, &plan_.refresh.graph,
                                   &plan_.average.graph};
  for (size_t number = 0; number <= plan_.earlier.size(); ++number) {
    const RunPlan& own = plan_.stage(number);
    graphs.insert(graphs.end(), {&own.pass.graph, &own.measure.graph, &own.update.graph});
    Stage& stage = stages_.emplace_back(Stage{{}, {&own.measure}, {&own.update}});
    const std::span<const Schedule> parts =
        exchange_ ? std::span(exchange_->pass_parts(number)) : std::span(&own.pass, 1);
    for (const Schedule& part : parts) stage.pass_parts.push_back({&part});
  }
  device.prepare(graphs);
}

Engine::~Engine() {
  try {
    device_->synchronize();
  } catch (const RunError& error) {
    note("while releasing the device: {}", error.what());
  }
}

void Engine::initialize(uint64_t seed) {
  std::vector<float> values;
  for (const Parameter& parameter : plan_.weights.parameters.list()) {
    if (parameter.init.kind == Init::Kind::constant && parameter.init.amount == 0) {
      const Value zeros = parameter.in(Region::master);  // a table may be too large to send
      device_->fill(address(zeros), 0, zeros.bytes());
      weights_stale_ = true;
      continue;
    }
    values.resize(parameter.size());
    stoker::initialize(parameter, seed, values);
    write(parameter.in(Region::master), values);
  }
}

void Engine::compile() {
  const PlanRequest& request = plan_.request;
  if (!device_->card() || !request.optim) return;
  Random random(0);
  std::vector<int32_t> rows(request.micro_batch * (request.length + 1));
  for (int32_t& token : rows) token = static_cast<int32_t>(random.below(request.model.vocab));
  const std::vector<float> scales = read(fp8_scales());
  refresh_weights();
  const size_t current = stage_;
  for (stage_ = 0; stage_ < stages_.size(); ++stage_) {
    run_pass(rows.data(), 0);
    make_program(stages_[stage_].measure);
    make_program(stages_[stage_].update);
  }
  stage_ = current;
  make_program(average_);
  write(fp8_scales(), scales);
  device_->synchronize();
}

std::vector<StateTensor> Engine::state() const {
  std::vector<StateTensor> tensors;
  for (const Parameter& parameter : plan_.weights.parameters.list()) {
    tensors.push_back({parameter.name, parameter.shape, parameter.in(Region::master)});
  }
  tensors.insert(tensors.end(), plan_.optimizer.tensors.begin(), plan_.optimizer.tensors.end());
  int64_t index = 0;
  for (const Fp8Site& site : plan_.fp8_sites) {
    tensors.push_back({"fp8_scale." + site.name, {2}, fp8_scale_of(index++)});
  }
  return tensors;
}

void Engine::assemble(const StateTensor& tensor) {
  if (tensor.is_sharded()) exchange_->assemble(tensor);
}

void Engine::distribute(const StateTensor& tensor) {
  const bool is_tables = plan_.exchange.is_sharded() && tensor.value.is_in(Region::optimizer);
  if (tensor.is_sharded() || is_tables) exchange_->distribute(tensor);
}

void Engine::copy_leaders_state() {
  if (!exchange_) return;
  exchange_->copy_leaders_state();
  weights_stale_ = true;
}

void* Engine::address(Value value) const { return bindings_(value).data; }

std::vector<float> Engine::read(Value value) {
  std::vector<float> values(value.size());
  device_->copy(values.data(), address(value), value.bytes());
  device_->synchronize();
  return values;
}

void Engine::write(Value value, std::span<const float> values) {
  if (std::ssize(values) != value.size()) {
    fail_run("{} values were given for a tensor of {}", values.size(), value.size());
  }
  if (values.empty()) return;
  device_->copy(address(value), values.data(), value.bytes());
  device_->synchronize();
  weights_stale_ |= value.is_in(Region::master);
}

GradientSummary Engine::compute_gradients(std::span<const int32_t> rows,
                                          const std::function<void()>& while_running) {
  const PlanRequest& request = stage().request;
  if (!request.optim || std::ssize(rows) != request.step_sequences * (request.length + 1)) {
    fail_run("a step needs a training plan and {} rows of {} tokens", request.step_sequences,
             request.length + 1);
  }
  refresh_weights();
  if (request.conversations) answer_weight_ = answer_weight(rows);
  run_passes(rows);
  if (while_running) while_running();
  for (int repeat = 0; adapt_fp8_scales() && repeat < kMostFp8Repeats; ++repeat) run_passes(rows);

  const std::vector<float> own = read(stage().io.totals);
  const auto totals =
      exchange_ ? exchange_->step_totals(own[0], own[1]) : std::vector<double>{own[0], own[1]};
  return {totals[0] / static_cast<double>(request.step_sequences * request.length),
          std::sqrt(totals[1])};
}

void Engine::update(const UpdateSettings& settings) {
  settings_ = settings;
  device_->copy(address(stage().io.settings), &settings_, sizeof(settings_));
  run(stages_[stage_].update);
  share_updates();
}

void Engine::average(int64_t count, bool is_last) {
  average_settings_ = {.schedule = 1 / static_cast<float>(count), .progress = is_last ? 1.0F : 0};
  device_->copy(address(plan_.io.settings), &average_settings_, sizeof(average_settings_));
  run(average_);
  if (is_last) share_updates();
}

void Engine::share_updates() {
  if (!plan_.exchange.is_sharded()) return;
  exchange_->share_updates();
  run(refresh_dense_);
}

std::vector<float> Engine::row_losses(std::span<const int32_t> tokens,
                                      std::span<const int32_t> targets) {
  if (tokens.size() != targets.size() || std::ssize(tokens) % plan_.request.length != 0) {
    fail_run("evaluation needs whole sequences of {} tokens, and a target for each token",
             plan_.request.length);
  }
  refresh_weights();
  const IoValues& io = plan_.io;
  std::vector<float> losses(tokens.size());
  if (io.seeds) device_->fill(address(io.seeds), 0, io.seeds.bytes());
  for (int64_t first = 0; first < std::ssize(tokens); first += io.tokens.rows) {
    const int64_t count = std::min(io.tokens.rows, std::ssize(tokens) - first);
    if (plan_.request.conversations) {
      write_marked(io, tokens.subspan(first, count), &targets[first], plan_.request.length, 1);
    } else {
      if (count < io.tokens.rows) {
        device_->fill(address(io.tokens), 0, io.tokens.bytes());
        device_->fill(address(io.targets), 0xFF, io.targets.bytes());
      }
      device_->copy(address(io.tokens), &tokens[first], count * kTokenBytes);
      device_->copy(address(io.targets), &targets[first], count * kTokenBytes);
    }
    run(evaluate_);
    device_->copy(&losses[first], address(io.row_loss), count * size_of(DType::f32));
  }
  device_->synchronize();
  return losses;
}

void Engine::poison_arena() { device_->fill(bindings_.arena, 0xFF, plan_.arena_bytes); }

void Engine::make_program(Compiled& compiled) {
  if (compiled.program || compiled.schedule->graph.nodes.empty()) return;
  Bindings bindings = bindings_;
  bindings.plan = compiled.schedule->memory;
  compiled.program = device_->compile(compiled.schedule->graph, bindings);
}

void Engine::run(Compiled& compiled) {
  const Schedule& schedule = *compiled.schedule;
  if (schedule.graph.nodes.empty()) return;
  make_program(compiled);
  if (timed_runs_ != nullptr) {
    timed_runs_->push_back(
        {&schedule.graph, compiled.program->run_timed(), std::chrono::steady_clock::now()});
  } else {
    compiled.program->run();
  }
}

void Engine::refresh_weights() {
  if (std::exchange(weights_stale_, false)) run(refresh_);
}

void Engine::run_pass(const int32_t* rows, int64_t number, bool is_last) {
  const int64_t length = stage().request.length;
  if (stage().request.conversations) {
    write_marked(stage().io, std::span(rows, stage().request.micro_batch * (length + 1)), rows + 1,
                 length + 1, answer_weight_);
  } else {
    for (const auto& [to, from] :
         {std::pair{stage().io.tokens, rows}, {stage().io.targets, rows + 1}}) {
      device_->copy_rows(address(to), from, stage().request.micro_batch, length * kTokenBytes,
                         (length + 1) * kTokenBytes);
    }
  }
  if (stage().io.seeds) write_seeds(rows);
  if (const Value pass = stage().io.pass) {
    device_->copy(address(pass), &pass_numbers_[number], pass.bytes());
  }
  std::vector<Compiled>& parts = stages_[stage_].pass_parts;
  for (size_t part = 0; part < parts.size(); ++part) {
    run(parts[part]);
    if (is_last && exchange_) exchange_->sum_gradients(stage_, part);
  }
}

// The plan divides by all of a step's tokens. With this weight it divides by the scored ones, on
// all ranks and in all passes, so neither of those changes the result.
float Engine::answer_weight(std::span<const int32_t> rows) {
  const PlanRequest& request = stage().request;
  const int64_t first = stage().first_pass_of(request.rank) * request.micro_batch;
  int64_t scored = 0;
  for (int64_t row = first; row < first + stage().passes_per_step() * request.micro_batch; ++row) {
    scored += std::ranges::count_if(rows.subspan(row * (request.length + 1) + 1, request.length),
                                    is_scored);
  }
  const double all = ranks_->sum({static_cast<double>(scored)})[0];
  return static_cast<float>(static_cast<double>(request.step_sequences * request.length) /
                            std::max(all, 1.0));
}

// Sequences start `stride` apart. A target that is not scored stays a valid id, with no weight.
void Engine::write_marked(const IoValues& io, std::span<const int32_t> tokens,
                          const int32_t* targets, int64_t stride, float weight) {
  const int64_t length = stage().request.length;
  std::vector<int32_t> ids(io.tokens.rows), next_ids(ids.size()), starts(ids.size());
  std::vector<float> weights(ids.size());
  for (int64_t row = 0; row < std::ssize(tokens) / stride; ++row) {
    int32_t start = 0;
    for (int32_t position = 0; position < length; ++position) {
      const int64_t from = row * stride + position, to = row * length + position;
      if (starts_example(tokens[from])) start = position;
      ids[to] = id_of(tokens[from]);
      starts[to] = start;
      if (targets[from] < 0) continue;
      next_ids[to] = id_of(targets[from]);
      weights[to] = is_scored(targets[from]) ? weight : 0;
    }
  }
  device_->copy(address(io.tokens), ids.data(), io.tokens.bytes());
  device_->copy(address(io.targets), next_ids.data(), io.targets.bytes());
  device_->copy(address(io.starts), starts.data(), io.starts.bytes());
  device_->copy(address(io.loss_weights), weights.data(), io.loss_weights.bytes());
  device_->synchronize();
}

void Engine::seed_draws(uint64_t seed, int64_t step) {
  draws_ = checksum(fmt::format("{} {}", seed, step));
}

// A sequence's place in the step does not count, so neither micro-batch nor ranks change its seed.
void Engine::write_seeds(const int32_t* rows) {
  const int64_t length = stage().request.length;
  std::vector<int32_t> seeds;
  for (int64_t row = 0; row < stage().request.micro_batch; ++row) {
    const std::string_view bytes(reinterpret_cast<const char*>(rows + row * (length + 1)),
                                 length * kTokenBytes);
    seeds.insert(seeds.end(), length, static_cast<int32_t>((checksum(bytes) ^ draws_) >> 33 | 1));
  }
  device_->copy(address(stage().io.seeds), seeds.data(), stage().io.seeds.bytes());
  device_->synchronize();
}

void Engine::run_passes(std::span<const int32_t> rows) {
  device_->fill(address(in_region(Region::gradients, DType::f32, 0, 0, 0)), 0,
                plan_.weights.parameters.dense_size() * size_of(DType::f32));
  device_->fill(address(stage().io.totals), 0, stage().io.totals.bytes());
  const int64_t pass_tokens = stage().request.micro_batch * (stage().request.length + 1);
  const int64_t end = stage().first_pass_of(stage().request.rank + 1);
  for (int64_t pass = stage().first_pass_of(stage().request.rank); pass < end; ++pass) {
    run_pass(&rows[pass * pass_tokens], pass, pass + 1 == end);
  }
  run(stages_[stage_].measure);
}

// Returns whether the passes should run again.
bool Engine::adapt_fp8_scales() {
  if (plan_.fp8_sites.empty()) return false;
  std::vector<float> scales = read(fp8_scales());
  if (exchange_) exchange_->agree_on_amax(scales);
  bool any_was_poor = false;
  for (size_t site = 0; site < plan_.fp8_sites.size(); ++site) {
    float* row = &scales[site * kFp8ScaleStride];
    const auto [next, was_poor] = adapt_fp8_scale({row[0], row[1]}, plan_.fp8_sites[site].dtype);
    row[0] = next.scale;
    row[1] = next.amax;
    any_was_poor |= was_poor;
  }
  write(fp8_scales(), scales);
  return any_was_poor;
}

Value Engine::fp8_scales() const {
  return in_region(Region::fp8_scales, DType::f32, 0, std::ssize(plan_.fp8_sites), kFp8ScaleStride);
}

}  // namespace stoker
