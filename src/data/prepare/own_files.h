#pragma once

#include <string>

// What stoker wrote into a folder of text is no text to train on. Read as such, it would also
// change the data under a run that is to be resumed.
namespace stoker {

// A run, a sweep or an exported model.
bool holds_results(const std::string& folder);

bool is_report(const std::string& path);

// This command's output, or that of an earlier one.
bool is_own_log(const std::string& path);

}  // namespace stoker
