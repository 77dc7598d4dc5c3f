#include "infer/cached_decoder.h"

#include <cmath>
#include <numeric>

#include "backend/cpu/cpu_device.h"
#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "infer/first_head.h"
#include "ir/rewriter.h"
#include "model/captured.h"

namespace stoker {
namespace {

constexpr int64_t kTokensAtOnce = 512;
constexpr int64_t kFloatBytes = size_of(DType::f32);

// Region::io holds a context's worth of each of these, and then the logits.
constexpr int64_t kPositionsInput = kModelInputs;
constexpr int64_t kInputs = kModelInputs + 1;

// A piece may begin anywhere in its sequence, so its positions are given to it.
ir::Graph with_given_positions(const ir::Graph& graph) {
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](ir::Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op == ir::Op::position) {
      node.op = ir::Op::input;
      node.a = kPositionsInput;
    }
    return make(rewriter.to, node);
  });
}

}  // namespace

CachedDecoder::CachedDecoder(const ModelConfig& config, const ReadParameter& read)
    : config_(config), device_(open_cpu_device()) {
  validate(config);
  config_.document_separator = -1;  // a new document is a restart()
  TracedModel model = trace_for_evaluation(config_);
  const ir::Node head = model.graph[first_head(model.graph)];
  const ir::Node& weight = model.graph[head.in[1]];
  head_ = in_region(Region::master, DType::f32, weight.a, std::min(head.a, config.vocab),
                    weight.shape.cols);
  logit_cap_ = static_cast<float>(head.number);
  model.graph.roots = {head.in[0]};
  graph_ = with_given_positions(model.graph);
  for (ir::Id id = 0; id < graph_.size(); ++id) {
    const ir::Node& node = graph_[id];
    if (node.op != ir::Op::attention) continue;
    cache_width_ += graph_[node.in[1]].shape.cols + graph_[node.in[2]].shape.cols;
  }
  histories_ = Histories::of(graph_, config_.context);

  reserve(Region::io, (logits().offset + logits().size()) * kFloatBytes);
  device_->fill(bindings_(io(0, DType::i32, 0)).data, 0, logits().offset * kFloatBytes);
  reserve(Region::master, model.parameters.padded_size() * kFloatBytes);
  for (const Parameter& parameter : model.parameters.list()) {
    const Tensor tensor = bindings_(parameter.in(Region::master));
    device_->copy(tensor.data, read(parameter).data(), tensor.bytes());
  }
  const Value tables = in_region(Region::constants, DType::f32, 0, 1, std::ssize(graph_.tables));
  reserve(Region::constants, tables.bytes());
  device_->copy(bindings_(tables).data, graph_.tables.data(), tables.bytes());
}

std::byte* CachedDecoder::reserve(Memory& memory, int64_t bytes) {
  if (bytes <= memory.bytes) return memory.start.get();
  memory = {};
  if (const int64_t free = device_->free_bytes(); bytes > free) {
    fail_input(
        "sampling needs {} MiB more memory, and {} MiB is free; use a smaller model or ask "
        "for fewer tokens",
        bytes / kMiB, free / kMiB);
  }
  memory = {device_->allocate(bytes), bytes};
  return memory.start.get();
}

void CachedDecoder::reserve(Region region, int64_t bytes) {
  const auto index = static_cast<size_t>(region);
  bindings_.regions.at(index) = reserve(regions_.at(index), bytes);
}

Value CachedDecoder::io(int64_t number, DType dtype, int64_t rows) const {
  return in_region(Region::io, dtype, number * config_.context, rows, 1);
}

Value CachedDecoder::logits() const { return io(kInputs, DType::f32, 1).view(0, 1, head_.rows); }

void CachedDecoder::restart(int64_t capacity) {
  if (capacity < 1 || capacity > config_.context) {
    fail_run("a sequence holds 1 to {} tokens, not {}", config_.context, capacity);
  }
  capacity_ = capacity;
  tokens_.clear();
  if (!histories_) return;
  reserve(Region::cache, histories_->bytes() + capacity * cache_width_ * kFloatBytes);
  device_->fill(bindings_(histories_->ids()).data, 0, histories_->bytes());
}

std::span<const float> CachedDecoder::feed(std::span<const int32_t> tokens) {
  if (tokens.empty() || std::ssize(tokens) > room()) {
    fail_run("{} tokens were fed to a sequence with room for {}", tokens.size(), room());
  }
  for (const int32_t token : tokens) {
    if (token >= 0 && token < config_.vocab) continue;
    fail_input(
        "token {} is outside the model's vocabulary of {}; use the tokenizer that it was "
        "trained with",
        token, config_.vocab);
  }
  const int64_t known = histories_ ? std::ssize(tokens_) : 0;
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  int64_t piece = capacity_;
  if (histories_) {
    std::ranges::copy(tokens, bindings_(histories_->ids()).as<int32_t>() + known);
    if (histories_->empty()) piece = kTokensAtOnce;
    if (!histories_->empty() && known > 0) piece = 1;
  }
  for (int64_t first = known; first < std::ssize(tokens_); first += piece) {
    run(first, std::min(piece, std::ssize(tokens_) - first));
  }
  const std::span result(bindings_(logits()).as<float>(), logits().size());
  if (logit_cap_ != 0) {
    for (float& logit : result) logit = logit_cap_ * std::tanh(logit / logit_cap_);
  }
  return result;
}

Graph CachedDecoder::compile(int64_t count) const {
  Graph schedule(DType::f32);
  const Value x = schedule.temporary(count, head_.cols, DType::f32);
  Frame frame{.tokens = count, .length = count};
  for (int64_t number = 0; number < kInputs; ++number) {
    frame.bound.push_back(io(number, DType::i32, count));
  }
  const ir::Graph graph = histories_ ? histories_->applied_to(graph_, count, frame.bound) : graph_;
  frame.bound.push_back(x);
  const Target& target = device_->select_kernels({});
  compile_into(schedule, forward_graph(graph, frame, target), frame, target);
  schedule.append(op::Matmul{.a = x.row_range(count - 1, 1), .b = head_, .out = logits()});
  return schedule;
}

void CachedDecoder::run(int64_t first, int64_t count) {
  if (count == 1 && !for_one_token_) for_one_token_ = compile(1);
  Graph schedule = count == 1 ? *for_one_token_ : compile(count);
  if (histories_ && count == 1) histories_->move_to(first, schedule);
  int64_t offset = histories_ ? histories_->bytes() / kFloatBytes : 0;
  for (Node& node : schedule.nodes) {
    auto* attention = std::get_if<op::Attention>(&node.op);
    if (attention == nullptr || !histories_) continue;
    const int64_t width = attention->heads.key_width() + attention->heads.value_width();
    attention->cache = in_region(Region::cache, DType::f32, offset, first + count, width);
    offset += capacity_ * width;
  }

  std::copy_n(&tokens_[first], count, bindings_(io(kTokensInput, DType::i32, count)).as<int32_t>());
  int32_t* positions = bindings_(io(kPositionsInput, DType::i32, count)).as<int32_t>();
  std::iota(positions, positions + count, first);
  bindings_.plan = plan_memory(schedule, device_->select_kernels({}));
  bindings_.arena = reserve(arena_, bindings_.plan.arena_bytes);
  device_->compile(schedule, bindings_)->run();
}

}  // namespace stoker
