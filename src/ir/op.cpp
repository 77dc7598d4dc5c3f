#include "ir/op.h"

#include <array>
#include <cstddef>

namespace stoker::ir {

const char* name_of(Op op) {
  constexpr std::array kNames{"constant",      "setting",   "parameter",  "table",
                              "input",         "position",  "column",     "add",
                              "sub",           "mul",       "div",        "max",
                              "min",           "less",      "equal",      "select",
                              "square",        "abs",       "exp2",       "expm1",
                              "log",           "tanh",      "sigmoid",    "erf",
                              "sqrt",          "rsqrt",     "sin",        "cos",
                              "floor",         "bit_xor",   "bit_and",    "shift_right",
                              "mod",           "to_float",  "index",      "round",
                              "detach",        "copy",      "row_sum",    "row_max",
                              "tile",          "roll",      "slice",      "pad",
                              "concat",        "shift",     "scan_sum",   "scan_max",
                              "scan_match",    "gather",    "scatter",    "total",
                              "matmul",        "attention", "head_loss",  "attention_backward",
                              "cross_entropy", "odds_loss", "result",     "quantize",
                              "transposed",    "barrier",   "accumulate", "output"};
  static_assert(kNames.size() == static_cast<size_t>(Op::output) + 1);
  return kNames.at(static_cast<size_t>(op));
}

}  // namespace stoker::ir
