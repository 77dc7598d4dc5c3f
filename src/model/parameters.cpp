#include "model/parameters.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/random.h"

namespace stoker {

Value Parameters::add(std::vector<Parameter> parts, int64_t padded_rows) {
  const int64_t start = padded_size_;
  const int64_t cols = parts.front().cols();
  int64_t rows = 0;
  for (Parameter& part : parts) {
    part.offset = start + rows * cols;
    rows += part.rows();
    list_.push_back(std::move(part));
  }
  rows = std::max(rows, padded_rows);
  padded_size_ = round_up(start + rows * cols, kAlignment);
  return in_region(Region::master, DType::f32, start, rows, cols);
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Parameter& parameter : list_) total += parameter.size();
  return total;
}

std::map<int64_t, int64_t> Parameters::put_tables_last() {
  std::map<int64_t, int64_t> moved;
  std::vector<Parameter> sorted;
  int64_t next = 0;
  for (const bool are_tables : {false, true}) {
    for (const Parameter& parameter : list_) {
      if ((parameter.role == Role::table) != are_tables) continue;
      sorted.emplace_back(parameter).offset = moved[parameter.offset] = next;
      next += padded_end(parameter) - parameter.offset;
    }
  }
  list_ = std::move(sorted);
  return moved;
}

std::span<const Parameter> Parameters::dense() const {
  return {list_.begin(), std::ranges::find(list_, Role::table, &Parameter::role)};
}

int64_t Parameters::padded_end(const Parameter& parameter) const {
  const auto next = std::ranges::upper_bound(list_, parameter.offset, {}, &Parameter::offset);
  return next == list_.end() ? padded_size_ : next->offset;
}

void initialize(const Parameter& parameter, uint64_t seed, std::span<float> values) {
  const auto amount = static_cast<float>(parameter.init.amount);
  const auto offset = static_cast<float>(parameter.init.offset);
  const int64_t size = std::ssize(values);
  if (parameter.init.kind == Init::Kind::constant) {
    std::ranges::fill(values, offset + amount);
    return;
  }
  if (parameter.init.kind == Init::Kind::ramp) {
    const float slope = amount / static_cast<float>(std::max<int64_t>(size - 1, 1));
    for (int64_t at = 0; at < size; ++at) values[at] = offset + slope * static_cast<float>(at);
    return;
  }
  // A stream for each block, so that threads cannot change the numbers.
  constexpr int64_t kBlock = 1 << 16;
#pragma omp parallel for if (size > 4 * kBlock)
  for (int64_t first = 0; first < size; first += kBlock) {
    Random random(seed, parameter.name + "@" + std::to_string(first));
    for (float& value : values.subspan(first, std::min(kBlock, size - first))) {
      value = offset + amount * (parameter.init.kind == Init::Kind::normal
                                     ? random.normal()
                                     : static_cast<float>(2 * random.uniform() - 1));
    }
  }
}

}  // namespace stoker
