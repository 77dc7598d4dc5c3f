#pragma once

#include <string_view>
#include <vector>

#include "config/settings.h"

namespace stoker {

// A TOML document's values as text, under their dotted names. It also takes a value that TOML
// would want in quotes, such as 2**19, 512k or BF16. Throws InputError with the line.
std::vector<Settings::Entry> toml_entries(std::string_view text);

// Text as a TOML value that toml_entries gives back as it is: a number, a switch or a string.
std::string toml_value(const std::string& text);

}  // namespace stoker
