#pragma once

#include "model/builder.h"
#include "model/layers.h"
#include "runtime/run_plan.h"

namespace stoker::testing {

inline constexpr Init kAnyInit{Init::Kind::normal, 0.1};

// A model whose loss is `loss(builder, x)`, where x is an embedding of 32 columns. The lambda
// captures nothing.
template <typename Loss>
PlanRequest sketch_loss(Loss /*loss*/) {
  struct Model : ModelBuilder {
    using ModelBuilder::ModelBuilder;
    Expr loss() override {
      return Loss{}(*this, 8 * embedding("embed", tokens, config.vocab, config.width, kAnyInit));
    }
  };
  return {.model = {.layers = 1,
                    .width = 32,
                    .heads = 1,
                    .kv_heads = 1,
                    .head_size = 16,
                    .hidden = 32,
                    .vocab = 50,
                    .context = 8,
                    .definition = define<Model>},
          .optim = OptimConfig{},
          .length = 8,
          .step_sequences = 2};
}

// The same, with a head after `piece(builder, x)`.
template <typename Piece>
PlanRequest sketch(Piece /*piece*/) {
  return sketch_loss([](ModelBuilder& m, Expr x) {
    m.enter_layer(0);
    const Expr y = Piece{}(m, x);
    m.enter_layer(-1);
    const Expr head = m.matrix("head", m.config.vocab, y.cols(), kAnyInit, Role::head);
    return head_loss(y, head, m.targets, m.config.vocab, 0);
  });
}

}  // namespace stoker::testing
