#include "data/prepare/separator.h"

#include <algorithm>
#include <utility>

#include "core/text.h"

namespace stoker {

DocumentCutter::DocumentCutter(std::string separator, const TextSink& sink)
    : separator_(std::move(separator)), sink_(sink) {}

void DocumentCutter::add(std::string_view text, bool last) {
  std::string_view rest = pending_ += text;
  const size_t length = separator_.size();
  // The byte after a separator must have arrived too.
  for (size_t at = 0; (at = rest.find(separator_)) != std::string_view::npos &&
                      (last || at + length < rest.size());) {
    give(rest.substr(0, at));
    rest.remove_prefix(at + length);
    if (at_line_start_ && rest.starts_with('\n')) rest.remove_prefix(1);
    end_document();
    ++separators_;
  }
  const size_t sure =
      last ? rest.size()
           : complete_utf8_prefix(rest.substr(0, rest.size() - std::min(length, rest.size())));
  give(rest.substr(0, sure));
  pending_.erase(0, pending_.size() - rest.size() + sure);
  if (last) end_document();
}

void DocumentCutter::give(std::string_view piece) {
  if (piece.empty()) return;
  at_line_start_ = piece.ends_with('\n');
  if (begun_) return sink_(piece, false);
  blank_ += piece;
  begun_ = piece.find_first_not_of(" \t\n") != std::string_view::npos ||
           std::ssize(blank_) > 16 * kBlockBytes;
  if (begun_) sink_(blank_, false);
}

void DocumentCutter::end_document() {
  if (std::exchange(begun_, false)) sink_({}, true);
  blank_.clear();
  at_line_start_ = true;
}

}  // namespace stoker
