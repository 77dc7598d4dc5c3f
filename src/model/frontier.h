#pragma once

#include "model/decoder.h"

namespace stoker {

// The model of the `frontier` preset, as what it changes in the `autoresearch` preset's Decoder.
// With all its keys off it is that Decoder.
class Frontier : public Decoder {
 public:
  using Decoder::Decoder;

  Expr look_up() override;
  Expr values(Expr n, Expr v) override;
  Expr attend(Expr n, Expr q, Expr k, Expr v) override;
  Expr mlp(Expr n) override;
  Expr norm(const std::string& name, Expr x) override;

 private:
  // The row of a table of its own for each token's last `order` ids.
  Expr ngram(const std::string& name, int64_t order, int64_t cols);
  // From 0 to 2 for each head, from the stream's first channels. It starts at 1.
  Expr gate(const std::string& name, Expr n, int64_t heads);
  // By name, for the lengths that the config asks for.
  std::map<std::string, ir::Match> matches();

  int64_t tables_ = 0;
};

}  // namespace stoker
