#pragma once

#include <string>
#include <string_view>

namespace stoker {

// Valid UTF-8 that a terminal shows and does not obey: each control character but the tab and the
// line feed is spelled out, as in \x1b.
std::string printable(std::string_view text);

}  // namespace stoker
