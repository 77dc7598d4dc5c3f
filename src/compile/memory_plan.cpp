#include "compile/memory_plan.h"

#include <algorithm>

#include "compile/lifetimes.h"
#include "core/arithmetic.h"

namespace stoker {
namespace {

constexpr int64_t kAlignment = 256;

struct Block {
  int64_t bytes;
  size_t first_node, last_node;
  int64_t* offset;
};

// Largest first, each at the lowest offset that is free for its whole life.
int64_t place(std::vector<Block> blocks) {
  std::ranges::stable_sort(blocks, std::greater{}, &Block::bytes);
  std::vector<Block> placed;  // by offset
  int64_t end = 0;
  for (const Block& block : blocks) {
    int64_t offset = 0;
    for (const Block& other : placed) {
      if (other.last_node < block.first_node || other.first_node > block.last_node) continue;
      if (offset + block.bytes <= *other.offset) break;
      offset = std::max(offset, *other.offset + other.bytes);
    }
    *block.offset = offset;
    end = std::max(end, offset + block.bytes);
    const auto offset_of = [](const Block& other) { return *other.offset; };
    placed.insert(std::ranges::upper_bound(placed, offset, {}, offset_of), block);
  }
  return end;
}

}  // namespace

MemoryPlan plan_memory(const Graph& graph, const Target& target,
                       const std::vector<bool>& is_outside) {
  MemoryPlan plan;
  plan.buffer_offsets.resize(graph.buffer_count());
  plan.workspace_offsets.resize(graph.nodes.size());
  plan.workspace_bytes.resize(graph.nodes.size());

  const std::vector<std::optional<Lifetime>> lives = lifetimes(graph);
  std::vector<Block> blocks;
  for (int32_t buffer = kRegionCount; buffer < graph.buffer_count(); ++buffer) {
    const Value whole = graph.whole_temporary(buffer);
    const std::optional<Lifetime>& life = lives[buffer];
    if (!life || (!is_outside.empty() && is_outside[buffer])) continue;
    blocks.push_back({round_up(whole.bytes(), kAlignment), life->first, life->last,
                      &plan.buffer_offsets[buffer]});
  }
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    const int64_t bytes = round_up(target.workspace_bytes(graph.nodes[node].op), kAlignment);
    plan.workspace_bytes[node] = bytes;
    if (bytes > 0) blocks.push_back({bytes, node, node, &plan.workspace_offsets[node]});
  }
  plan.arena_bytes = place(std::move(blocks));
  return plan;
}

Tensor Bindings::operator()(Value value) const {
  if (!value) return {};
  std::byte* base =
      value.is_temporary() ? arena + plan.buffer_offsets[value.buffer] : regions[value.buffer];
  if (!outside.empty() && outside[value.buffer] != nullptr) base = outside[value.buffer];
  return {base + value.offset * size_of(value.dtype), value.dtype, value.rows, value.cols,
          value.stride};
}

Fp8Output Bindings::operator()(const Fp8Values& values) const {
  return {(*this)(values.plain), (*this)(values.transposed), (*this)(values.scale).as<Fp8Scale>()};
}

Tensor Bindings::workspace(size_t node) const {
  if (plan.workspace_bytes[node] == 0) return {};
  return {arena + plan.workspace_offsets[node], DType::byte, 1, plan.workspace_bytes[node]};
}

}  // namespace stoker
