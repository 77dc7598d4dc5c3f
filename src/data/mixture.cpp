#include "data/mixture.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"

namespace stoker {

std::string describe(const Mixture& mixture, int64_t context, int64_t rows) {
  const std::vector<int64_t> counts = RowDealer(mixture.stages, context).counts(rows);
  std::string text;
  for (size_t i = 0; i < counts.size(); ++i) {
    const auto& [name, first, tokens] = mixture.sources[i];
    const auto own = static_cast<double>(counts[i]);
    const double share = rows > 0 ? own / static_cast<double>(rows) : mixture.stages[0].shares[i];
    text += fmt::format("{}{} {:.3g}%", i > 0 ? ", " : "", name, 100 * share);
    if (own == 0) continue;
    text += fmt::format(" ({:.3g} epochs)",
                        own * static_cast<double>(context) / static_cast<double>(tokens));
  }
  return text;
}

int64_t parts_of(double share) { return std::llround(std::ldexp(share, 30)); }

RowDealer::RowDealer(const std::vector<Stage>& stages, int64_t context) {
  for (const Stage& stage : stages) {
    Stretch stretch{.first_row = ceil_div(stage.from_tokens, context)};
    for (const double share : stage.shares) stretch.parts.push_back(parts_of(share));
    stretch.before =
        stretches_.empty() ? std::vector<int64_t>(stage.shares.size()) : counts(stretch.first_row);
    stretches_.push_back(std::move(stretch));
  }
}

// Each source takes its share of the rows that the sources before it left. One more row therefore
// raises exactly one count.
std::vector<int64_t> RowDealer::counts(int64_t rows) const {
  const Stretch& stretch = *--std::ranges::upper_bound(stretches_, rows, {}, &Stretch::first_row);
  std::vector<int64_t> counts = stretch.before;
  int64_t rows_left = rows - stretch.first_row;
  int64_t parts_left = std::accumulate(stretch.parts.begin(), stretch.parts.end(), int64_t{0});
  for (size_t source = 0; parts_left > 0; parts_left -= stretch.parts[source++]) {
    const auto taken = static_cast<int64_t>(
        (static_cast<__int128>(rows_left) * stretch.parts[source] + parts_left / 2) / parts_left);
    counts[source] += taken;
    rows_left -= taken;
  }
  return counts;
}

RowDealer::Row RowDealer::deal(int64_t row) const {
  const std::vector<int64_t> before = counts(row);
  const auto raised = std::ranges::mismatch(before, counts(row + 1)).in1;
  return {static_cast<size_t>(raised - before.begin()), *raised};
}

}  // namespace stoker
