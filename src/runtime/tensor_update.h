#pragma once

#include <memory>
#include <span>

#include "backend/device.h"
#include "optim/rules.h"

namespace stoker {

// A parameter group's update of weights of one shape, which belong to the caller and may move. Each
// weight is four addresses: itself, its gradient of the same type, and its two f32 states.
class TensorUpdate {
 public:
  // `count` weights, which for Muon share their launches.
  TensorUpdate(Device& device, const Target& target, const ParameterGroup& group, Value weight,
               size_t count);

  int64_t scratch_bytes() const;
  void run(std::span<std::byte* const> addresses, std::byte* scratch,
           const UpdateSettings& settings);

 private:
  Device& device_;
  std::vector<int32_t> buffers_;  // of the addresses that one run of the program takes
  size_t nodes_ = 0;
  std::unique_ptr<Program> program_;
};

}  // namespace stoker
