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

}  // namespace stoker::ir
