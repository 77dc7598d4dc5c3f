#pragma once

#include "model/builder.h"
#include "model/layers.h"

namespace stoker {

// The model of every preset. To try an idea, derive from it, override a piece, and set
// ModelConfig::definition to define<YourDecoder>.
class Decoder : public ModelBuilder {
 public:
  explicit Decoder(const ModelConfig& model);

  Expr loss() override;

  virtual Expr embed();
  // The embedding before its norm.
  virtual Expr look_up();
  virtual Expr trunk(Expr x0);
  // One layer. It calls enter_layer.
  virtual Expr block(int64_t index, Expr x, Expr x0);
  // These two take the normalised stream, and give what is added to the stream.
  virtual Expr attention(Expr n);
  virtual Expr mlp(Expr n);
  // The parts of attention: what happens to q and k, what happens to v, and their meeting.
  virtual Expr positioned(Expr x);
  virtual Expr values(Expr n, Expr v);
  virtual Expr attend(Expr n, Expr q, Expr k, Expr v);
  // The MLP's, unless that is gated.
  virtual Expr activation(Expr h);
  virtual Expr norm(const std::string& name, Expr x);

  // The head's weight, with a row for each id. Call it outside the layers.
  Expr head();

  // With no gain, over each `group` columns or the whole row.
  Expr rms(Expr x, int64_t group = 0) { return rms_norm(x, epsilon_, group); }

  // How projections out of the residual stream start, and those into it.
  Init from_stream() const;
  Init into_stream() const;

 private:
  Expr gain(const std::string& name, int64_t size);
  Expr gained_heads(const std::string& name, Expr x);

  Expr epsilon_, angles_, window_angles_, first_keys_;
};

}  // namespace stoker
