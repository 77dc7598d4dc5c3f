#include "core/printable.h"

#include <fmt/core.h>

#include <cstdint>

#include "core/text.h"

namespace stoker {

std::string printable(std::string_view text) {
  std::string shown;
  for (const char letter : repair_utf8(text)) {
    const auto byte = static_cast<uint8_t>(letter);
    const bool low_control = (byte < ' ' && letter != '\n' && letter != '\t') || byte == 0x7F;
    const bool high_control = byte < 0xA0 && shown.ends_with('\xC2');  // U+0080 to U+009F
    if (high_control) shown.pop_back();
    if (low_control || high_control) {
      shown += fmt::format("\\x{:02x}", byte);
    } else {
      shown += letter;
    }
  }
  return shown;
}

}  // namespace stoker
