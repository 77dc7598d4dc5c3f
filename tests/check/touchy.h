#pragma once

#include "model/decoder.h"

namespace stoker::testing {

// A model with values that are mostly rounding, or that magnify it many times.
struct Touchy : Decoder {
  using Decoder::Decoder;

  Expr mlp(Expr n) override {
    const Expr h = linear("touchy", n, config.width, from_stream());
    const Expr centred = h - mean(h);
    const Expr nothing = tanh(h) - (2 * sigmoid(2 * h) - 1);
    return linear("of_nothing", nothing, config.width, from_stream()) + mean(centred) +
           Decoder::mlp(tanh(1e-3 / (centred * centred + 1e-9)) + sin(100 * h));
  }
};

}  // namespace stoker::testing
