#pragma once

#include <optional>
#include <string_view>

#include "ir/op.h"

namespace stoker::ir {

inline std::optional<Op> op_named(std::string_view name) {
  for (uint8_t number = 0; number <= static_cast<uint8_t>(Op::output); ++number) {
    if (name == name_of(static_cast<Op>(number))) return static_cast<Op>(number);
  }
  return {};
}

// Of the scalar ops that ir::apply takes; 0 for any other.
constexpr size_t operand_count(Op op) {
  if (op == Op::select) return 3;
  if ((op >= Op::add && op <= Op::equal) || (op >= Op::bit_xor && op <= Op::mod)) return 2;
  return (op >= Op::square && op <= Op::floor) || op == Op::round || op == Op::detach ? 1 : 0;
}

}  // namespace stoker::ir
