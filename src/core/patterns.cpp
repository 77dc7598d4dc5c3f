// expand_pattern of core/files.h. The C library matches the names; it has no `**`.
#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/process.h"

namespace stoker {
namespace {

using Paths = std::vector<std::string>;

Paths glob_matches(const std::string& pattern) {
  glob_t found{};
  Paths paths;
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

// A pattern that matches this path alone.
std::string escaped(std::string_view path) {
  std::string pattern;
  for (const char letter : path) {
    if (std::string_view("\\*?[]{}").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

void add_matches(const std::string& done, const std::string& pattern, Paths& paths);

// `folder` is empty or ends with a slash. `seen` stops links from leading round in a circle.
void add_matches_at_any_depth(const std::string& folder, const std::string& pattern,
                              std::set<std::string>& seen, Paths& paths) {
  const std::string place = folder.empty() ? "." : folder;
  if (!seen.insert(std::filesystem::canonical(place)).second) return;
  add_matches(folder, pattern, paths);
  for (const std::string& name : list_folder(place)) {
    if (name.starts_with('.') || !is_folder(folder + name)) continue;
    add_matches_at_any_depth(folder + name + '/', pattern, seen, paths);
  }
}

// `done` is the start of the path, and holds no pattern.
void add_matches(const std::string& done, const std::string& pattern, Paths& paths) {
  const size_t stars = pattern.find("**");
  if (stars == std::string::npos) {
    std::ranges::move(glob_matches(escaped(done) + pattern), std::back_inserter(paths));
    return;
  }
  const std::string above = pattern.substr(0, stars);
  const std::string below = pattern.substr(stars + 2);
  if ((!above.empty() && !above.ends_with('/')) || (!below.empty() && !below.starts_with('/'))) {
    fail_input("in {}{}, ** must stand alone between slashes, as in texts/**/*.txt", done, pattern);
  }
  for (const std::string& folder :
       above.empty() ? Paths{done} : glob_matches(escaped(done) + above)) {
    if (!folder.empty() && !is_folder(folder)) continue;
    std::set<std::string> seen;
    add_matches_at_any_depth(join_path(folder, ""), below.size() > 1 ? below.substr(1) : "*", seen,
                             paths);
  }
}

}  // namespace

std::vector<std::string> expand_pattern(const std::string& pattern) {
  if (path_exists(pattern)) return {pattern};
  const std::string whole = expand_home(pattern);
  if (path_exists(whole)) return {whole};
  Paths paths;
  add_matches("", whole, paths);
  std::sort(paths.begin(), paths.end());
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  return paths;
}

}  // namespace stoker
