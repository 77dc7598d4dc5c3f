#pragma once

#include "ir/expr.h"
#include "model/model_config.h"

// Common pieces of models. Each only builds IR, so none has gradient code or a kernel of its own.
namespace stoker {

using ir::Expr;

inline Expr relu(Expr x) { return maximum(x, 0); }
inline Expr leaky_relu(Expr x, double slope) { return x * where(x > 0, 1, slope); }
inline Expr silu(Expr x) { return x * sigmoid(x); }
Expr gelu(Expr x);  // the tanh approximation
Expr exact_gelu(Expr x);

// Over each `group` columns, or with 0 the whole row. Neither has a gain.
Expr rms_norm(Expr x, ir::Operand epsilon, int64_t group = 0);
Expr layer_norm(Expr x, ir::Operand epsilon);

// Each token gets the row of the one `by` before it. The first ones keep their own.
Expr earlier(Expr x, int64_t by = 1);

// A number from 0 to rows - 1 that follows from each token's last `order` ids. Each `salt` makes
// other n-grams collide.
Expr ngram_hash(Expr ids, int64_t order, int64_t rows, int64_t salt = 0);

// For each token, the position of the latest `separator` at or before it, or else 0.
Expr document_starts(Expr tokens, int64_t separator);

// (tokens, head_size / 2): the angle of each pair of a head's channels.
Expr rotary_angles(ir::Graph& graph, const ModelConfig& config);

// Turns each head's channels (j, j + head_size / 2) = (a, b) to (a cos - b sin, b cos + a sin).
Expr rotate(Expr x, Expr angles);

}  // namespace stoker
