#pragma once

#include <cstdint>
#include <string_view>

// This folder has what planning must know of the hand-written kernels. It needs no CUDA headers, so
// every build can plan for a GPU.
namespace stoker::kernels {

// Causal self-attention. Query head h reads KV head h / (heads / kv_heads).
struct AttentionShape {
  int64_t batch = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;  // query i sees keys i - window ... i; length or more means all earlier keys
  int64_t key_size = 0;  // of q and k where they are narrower than v

  int64_t query_size() const { return key_size > 0 ? key_size : head_size; }
};

struct AttentionNeeds {
  const char* name;
  const char* (*unsupported)(const AttentionShape&);  // null when the shape can run, else why not
  int64_t (*workspace_bytes)(const AttentionShape&, bool deterministic);
  bool (*takes_ending)(const AttentionShape&) = [](const AttentionShape&) { return false; };
  bool takes_out_dots = false;
  bool (*casts_out)(const AttentionShape&) = [](const AttentionShape&) { return false; };
};

extern const AttentionNeeds kHopperNeeds, kPortableNeeds, kCudnnNeeds;

// The portable kernel pads each head's rows to a multiple of this, and keeps two floats for each.
inline constexpr int kPortablePadding = 64;

// cuDNN's forward pass gets this workspace, and its backward pass this much more than it should
// need.
inline constexpr int64_t kCudnnSpareBytes = int64_t{1} << 20;

// `name` is one of those three's.
inline const AttentionNeeds& attention_needs(std::string_view name) {
  if (name == kHopperNeeds.name) return kHopperNeeds;
  return name == kCudnnNeeds.name ? kCudnnNeeds : kPortableNeeds;
}

}  // namespace stoker::kernels
