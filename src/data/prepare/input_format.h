#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace stoker {

enum class InputFormat : uint8_t { by_name, text, json, csv, tsv, raw_tsv, uint16, uint32 };

// The value of --format.
InputFormat format_named(const std::string& name);
const char* name_of(InputFormat format);

// The records that a text starts like, if any: JSON objects, or a table whose header has `column`.
std::optional<InputFormat> records_in(std::string_view start, const std::string& column);

// How to read text when there is no --format. `extension` is as extension_of gives it.
InputFormat choose_format(std::string_view extension, std::string_view start,
                          const std::optional<std::string>& column, bool found_in_folder);

}  // namespace stoker
