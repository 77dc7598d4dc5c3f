#include "infer/cached_decoder.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_device.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "model/decoder.h"

namespace stoker {
namespace {

// Region::io holds this many tokens, and then the logits.
constexpr int64_t kTokensAtOnce = 512;
constexpr int64_t kFloatBytes = size_of(DType::f32);

}  // namespace

CachedDecoder::CachedDecoder(const ModelConfig& config, const ReadParameter& read)
    : config_(config), device_(open_cpu_device()) {
  validate(config);
  config_.document_separator = -1;  // a new document is a restart()
  weights_ = declare_weights(config_, DType::f32);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    cache_.windows.push_back(config.window_of(layer));
  }
  reserve(Region::io, (kTokensAtOnce + config.vocab) * kFloatBytes);
  reserve(Region::master, weights_.parameters.padded_size() * kFloatBytes);
  for (const Parameter& parameter : weights_.parameters.list()) {
    const Tensor tensor = bindings_(parameter.in(Region::master));
    device_->copy(tensor.data, read(parameter).data(), tensor.bytes());
  }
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

void CachedDecoder::restart(int64_t capacity) {
  if (capacity < 1 || capacity > config_.context) {
    fail_run("a sequence holds 1 to {} tokens, not {}", config_.context, capacity);
  }
  cache_.capacity = capacity;
  cache_.filled = 0;
  reserve(Region::cache,
          config_.layers * capacity * 2 * config_.kv_heads * config_.head_size * kFloatBytes);
  const std::vector<float> constants = decoder_constants(config_, capacity);
  const Value table = in_region(Region::constants, DType::f32, 0, 1, std::ssize(constants));
  reserve(Region::constants, table.bytes());
  device_->copy(bindings_(table).data, constants.data(), table.bytes());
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
  const Value logits = in_region(Region::io, DType::f32, kTokensAtOnce, 1, config_.vocab);
  for (int64_t first = 0; first < std::ssize(tokens); first += kTokensAtOnce) {
    run(tokens.subspan(first, std::min(kTokensAtOnce, std::ssize(tokens) - first)), logits);
  }
  const std::span result(bindings_(logits).as<float>(), logits.size());
  if (const auto cap = static_cast<float>(config_.logit_cap); cap != 0) {
    for (float& logit : result) logit = cap * std::tanh(logit / cap);
  }
  return result;
}

// Building a graph takes little time beside running it, so each piece gets one of its own shape.
void CachedDecoder::run(std::span<const int32_t> tokens, Value logits) {
  const Value input = in_region(Region::io, DType::i32, 0, std::ssize(tokens), 1);
  Graph graph(DType::f32);
  const Value x = decoder(graph, config_, weights_, input, input.rows);
  graph.append(op::Matmul{.a = x.row_range(x.rows - 1, 1),
                          .b = weights_.head.row_range(0, config_.vocab),
                          .out = logits});
  continue_sequence(graph, cache_);

  bindings_.plan = plan_memory(graph, device_->select_kernels({}));
  bindings_.arena = reserve(arena_, bindings_.plan.arena_bytes);
  device_->copy(bindings_(input).data, tokens.data(), input.bytes());
  device_->compile(graph, bindings_)->run();
  cache_.filled += input.rows;
}

}  // namespace stoker
