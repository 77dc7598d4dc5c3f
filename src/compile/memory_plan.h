#pragma once

#include <array>
#include <vector>

#include "compile/graph.h"
#include "compile/target.h"
#include "core/tensor.h"

namespace stoker {

// Where each temporary, and each op's workspace, lies in one arena. Two share bytes only when
// their lifetimes do not meet. Offsets are multiples of 256.
struct MemoryPlan {
  std::vector<int64_t> buffer_offsets;     // by buffer; unused for the regions
  std::vector<int64_t> workspace_offsets;  // by node
  std::vector<int64_t> workspace_bytes;
  int64_t arena_bytes = 0;
};

// `is_outside` marks, by buffer, the temporaries that get no place in the arena.
MemoryPlan plan_memory(const Graph& graph, const Target& target,
                       const std::vector<bool>& is_outside = {});

// A plan's addresses, once its memory exists.
struct Bindings {
  std::array<std::byte*, kRegionCount> regions{};
  std::byte* arena = nullptr;
  MemoryPlan plan;
  std::vector<std::byte*> outside;  // by buffer, if any temporary is not in the arena

  Tensor operator()(Value value) const;  // an absent value gives an absent tensor
  Fp8Output operator()(const Fp8Values& values) const;
  Tensor workspace(size_t node) const;
};

}  // namespace stoker
