#pragma once

#include "model/decoder.h"

namespace stoker {

// The model of karpathy/nanochat, as what it changes in the `autoresearch` preset's Decoder.
class Nanochat : public Decoder {
 public:
  using Decoder::Decoder;

  Expr embed() override;
  Expr trunk(Expr x0) override;
  Expr values(Expr n, Expr v) override;
  Expr positioned(Expr x) override;
  Expr mlp(Expr n) override;

 private:
  // A sigmoid of x's first channels.
  Expr gate(const std::string& name, Expr x, int64_t channels, int64_t outputs);
};

}  // namespace stoker
