#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backend/device.h"
#include "infer/histories.h"
#include "model/weights.h"

namespace stoker {

using ReadParameter = std::function<std::vector<float>(const Parameter&)>;

// A model on the CPU, fed one sequence a piece at a time. It keeps each attention's keys and
// values and what each shift needs, so a further token costs one row of work. A model with a
// running sum or maximum is run on its whole sequence each time.
class CachedDecoder {
 public:
  CachedDecoder(const ModelConfig& config, const ReadParameter& read);

  // Begins a sequence of at most `capacity` tokens, which is at most the model's context.
  void restart(int64_t capacity);

  int64_t room() const { return capacity_ - std::ssize(tokens_); }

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
  Value io(int64_t number, DType dtype, int64_t rows) const;
  Value logits() const;
  Graph compile(int64_t count) const;
  void run(int64_t first, int64_t count);

  ModelConfig config_;
  std::unique_ptr<Device> device_;
  ir::Graph graph_;  // up to the head's input
  Value head_;
  float logit_cap_ = 0;
  std::optional<Histories> histories_;  // absent when nothing is kept
  int64_t cache_width_ = 0;             // of all the attentions together
  int64_t capacity_ = 0;
  std::vector<int32_t> tokens_;
  std::optional<Graph> for_one_token_;
  std::array<Memory, kRegionCount> regions_;
  Memory arena_;
  Bindings bindings_;
};

}  // namespace stoker
