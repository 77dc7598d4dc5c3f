#pragma once

#include <string>

// What the process takes over from whoever started it.
namespace stoker {

// Opens /dev/null in place of a closed standard stream. Otherwise the next file to be opened would
// take its number, and with it every line that is printed.
void fill_standard_streams();

// Throws RunError when standard output is a file that did not get all that was printed.
void require_output_written();

// "~/a" and "~name/a" as a shell reads them. A shell itself leaves them in --out=~/a and in quotes.
std::string expand_home(const std::string& path);

}  // namespace stoker
