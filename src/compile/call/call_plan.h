#pragma once

#include "compile/call/outline.h"
#include "compile/memory_plan.h"
#include "compile/passes/passes.h"

// A call is one use of an outline inside a loop that is not ours. The caller owns every tensor,
// runs the forward pass, and may later bring the results' gradients, its cotangents, for the
// backward pass. Neither pass changes what it reads, so either can run again.
namespace stoker {

struct CallRequest {
  int64_t tokens = 0;
  int64_t length = 1;
  std::vector<DType> output_types;  // by root
  std::vector<size_t> seeded;       // the roots that get cotangents; none: forward only
  bool fp8 = false;
};

// The caller's memory. `saved` is one piece that lasts from the forward pass to the backward pass.
enum class Owned : uint8_t { input, output, cotangent, gradient, saved };
inline constexpr size_t kOwnedKinds = 5;

struct CallPlan {
  // A temporary of the schedules that lies in the caller's memory.
  struct Place {
    int32_t buffer = 0;
    Owned kind = Owned::saved;
    size_t number = 0;  // of the input or the output
    int64_t offset = 0;
  };

  struct Pass {
    Graph graph{DType::f32};
    MemoryPlan memory;
  };

  int64_t tokens = 0;
  Pass forward, backward;
  std::vector<Place> places;
  // Region::master and then Region::weights start the saved memory. They hold only single rows.
  int64_t master_bytes = 0;
  int64_t saved_bytes = 0;

  std::vector<size_t> with_gradients;    // the inputs that the backward pass gives one for
  std::vector<size_t> read_in_backward;  // the inputs that must outlive the forward pass
  std::vector<Fp8Site> fp8_sites;
  std::vector<float> tables;
};

CallPlan plan_call(const Outline& outline, const CallRequest& request, const Target& target);

}  // namespace stoker
