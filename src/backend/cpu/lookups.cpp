#include <algorithm>
#include <unordered_map>

#include "backend/cpu/kernels.h"
#include "backend/cpu/vector_math.h"

namespace stoker::cpu {

void run(Context& cpu, const op::Slots& op) {
  const auto *keys = cpu.address<int32_t>(op.keys), *pass = cpu.address<int32_t>(op.pass);
  auto *slots = cpu.address<int32_t>(op.slots), *rows = cpu.address<int32_t>(op.rows);
  cpu.for_each_task(1, [&](int64_t) {
    const int64_t start = op.first + *pass * op.stride;
    for (int64_t place = 0; place < op.keys.rows; ++place) {
      const bool begins = place == 0 || keys[place] != keys[place - 1];
      slots[place] = begins ? static_cast<int32_t>(start + place) : slots[place - 1];
      rows[start + place] = begins ? keys[place] : -1;
    }
  });
}

void run(Context& cpu, const op::MergeSlots& op) {
  auto* rows = cpu.address<int32_t>(op.rows);
  const Matrix values = cpu(op.values);
  cpu.for_each_task(1, [&](int64_t) {
    std::unordered_map<int32_t, int64_t> slot_of;
    for (int64_t slot = 0; slot < values.rows; ++slot) {
      if (rows[slot] < 0) continue;
      const auto [first, is_new] = slot_of.try_emplace(rows[slot], slot);
      if (is_new) continue;
      add(values[first->second], values[slot], values.cols);
      rows[slot] = -1;
    }
  });
}

void run(Context& cpu, const op::Match& op) {
  const auto* all = cpu.address<int32_t>(op.ids);
  auto* out = cpu.address<int64_t>(op.out);
  cpu.for_each_range(op.ids.rows, op.length, [&](int64_t first, int64_t count) {
    const int32_t* ids = all + first;
    for (int64_t here = 0; here < count; ++here) {
      int64_t best = 0, next = 0;
      for (int64_t there = here - 1; there >= best && best < op.longest; --there) {
        const int64_t most = std::min(op.longest, there + 1);
        int64_t run = 0;
        while (run < most && ids[there - run] == ids[here - run]) ++run;
        if (run <= best) continue;
        best = run;
        next = ids[there + 1];
      }
      out[first + here] = best << 32 | next;
    }
  });
}

}  // namespace stoker::cpu
