#include <cstring>
#include <numeric>

#include "backend/cpu/formats.h"
#include "backend/cpu/kernels.h"

namespace stoker::cpu {

void run(Context& cpu, const op::Sum& op) {
  const Matrix x = cpu(op.x);
  const Matrix total = cpu(op.total);
  const int64_t pieces = ceil_div(x.size(), Context::kElementsPerTask);
  auto* shares = cpu.scratch_array<double>(pieces);
  cpu.for_each_range(x.size(), Context::kElementsPerTask, [&](int64_t first, int64_t count) {
    double share = 0;
    for (int64_t i = first; i < first + count; ++i) {
      const double value = x.data[i];
      share += op.squares ? value * value : value;
    }
    shares[first / Context::kElementsPerTask] = share;
  });
  cpu.for_each_task(1, [&](int64_t) {
    *total.data += static_cast<float>(std::accumulate(shares, shares + pieces, 0.0));
  });
}

void run(Context& cpu, const op::Zero& op) {
  auto* out = cpu.address<std::byte>(op.out);
  cpu.for_each_range(op.out.bytes(), kMiB,
                     [&](int64_t first, int64_t count) { std::memset(out + first, 0, count); });
}

void run(Context& cpu, const op::Sort& op) {
  const auto* index = cpu.address<int32_t>(op.index);
  auto *order = cpu.address<int32_t>(op.order), *keys = cpu.address<int32_t>(op.keys);
  const int64_t rows = op.index.rows;
  cpu.for_each_task(1, [&](int64_t) {
    std::iota(order, order + rows, 0);
    std::stable_sort(order, order + rows,
                     [&](int32_t a, int32_t b) { return index[a] < index[b]; });
    for (int64_t r = 0; r < rows; ++r) keys[r] = index[order[r]];
  });
}

void run(Context& cpu, const op::Scan& op) {
  const Matrix x = widen(cpu, op.x), out = result_of(cpu, op.out);
  const int64_t step = op.backwards ? -1 : 1;
  cpu.for_each_range(x.rows, op.length, [&](int64_t first, int64_t count) {
    int64_t r = op.backwards ? first + count - 1 : first;
    std::copy_n(x[r], x.cols, out[r]);
    for (; --count > 0; r += step) {
      for (int64_t c = 0; c < x.cols; ++c) {
        const float before = out[r][c], next = x[r + step][c];
        out[r + step][c] = op.takes_max ? std::max(before, next) : before + next;
      }
    }
  });
  put_in_place(cpu, out, op.out);
}

}  // namespace stoker::cpu
