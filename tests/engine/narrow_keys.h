#pragma once

#include <vector>

#include "model/decoder.h"
#include "model/layers.h"

namespace stoker::testing {

// q and k have heads of kKeySize, and v keeps model.head_size.
template <int64_t kKeySize>
struct NarrowKeys : Decoder {
  using Decoder::Decoder;

  Expr attention(Expr n) override {
    const Parts parts{{"q", config.heads * kKeySize},
                      {"k", config.kv_heads * kKeySize},
                      {"v", config.kv_heads * config.head_size}};
    const std::vector<Expr> qkv = linears("qkv", n, parts, from_stream());
    const Expr heads = ir::attention(rms(qkv[0], kKeySize), rms(qkv[1], kKeySize), qkv[2],
                                     config.head_size, config.window_of(layer()));
    return linear("out", heads, config.width, into_stream());
  }
};

}  // namespace stoker::testing
