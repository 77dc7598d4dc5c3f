#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/device.h"
#include "graph/passes/continue_sequence.h"
#include "model/weights.h"

namespace stoker {

using ReadParameter = std::function<std::vector<float>(const Parameter&)>;

// The decoder on the CPU, fed one sequence a piece at a time. It keeps each layer's keys and
// values, so a further token costs one row of work.
class CachedDecoder {
 public:
  CachedDecoder(const ModelConfig& config, const ReadParameter& read);

  // Begins a sequence of at most `capacity` tokens, which is at most the model's context.
  void restart(int64_t capacity);
  int64_t room() const { return cache_.capacity - cache_.filled; }

  // Returns the logits of the token that comes next, valid until the next call.
  std::span<const float> feed(std::span<const int32_t> tokens);

 private:
  struct Memory {
    Allocation start;
    int64_t bytes = 0;
  };

  // The contents are lost when it grows.
  std::byte* reserve(Memory& memory, int64_t bytes);
  void reserve(Region region, int64_t bytes);
  void run(std::span<const int32_t> tokens, Value logits);

  ModelConfig config_;
  std::unique_ptr<Device> device_;
  Weights weights_;
  SequenceCache cache_;
  std::array<Memory, kRegionCount> regions_;
  Memory arena_;
  Bindings bindings_;
};

}  // namespace stoker
