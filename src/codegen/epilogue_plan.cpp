#include "codegen/epilogue_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/sm90/gemm/tiles.h"

namespace stoker::codegen {
namespace {

using ir::Op;
using namespace kernels::sm90;

constexpr int64_t kMostTilesInARow = 8;
constexpr int kMostExchangedSums = 2;
constexpr int64_t kLongestShortSum = 8192;
constexpr int64_t kLongestSide = int64_t{1} << 30;  // coordinates are 32 bits wide
constexpr int kSpareRegisters = 88;                 // beside the accumulators and addresses
constexpr int64_t kMostWideSteps = 64;

// The copy engine moves rows of whole 16-byte units.
bool is_aligned(Value value) {
  const int64_t bytes = size_of(value.dtype);
  return value.offset * bytes % 16 == 0 && value.pitch() * bytes % 16 == 0 &&
         value.cols * bytes % 16 == 0;
}

bool operands_fit(const op::Matmul& op) {
  const bool in_fp8 = is_fp8(op.a.dtype);
  return is_aligned(op.a) && is_aligned(op.b) && is_aligned(op.second_b) && !op.transposes_a() &&
         op.b.dtype == (in_fp8 ? DType::e4m3 : DType::bf16) &&
         (in_fp8 || op.a.dtype == DType::bf16) &&
         (op.transposes_b() || (!in_fp8 && !op.second_b)) &&
         !(in_fp8 && (op.has_tiny_terms || op.k() > kLongestShortSum)) && op.n() % 8 == 0 &&
         std::max({op.m(), op.n(), op.k()}) < kLongestSide;
}

class Planner {
 public:
  Planner(const op::Matmul& op, bool deterministic, bool may_hold)
      : plan_{hoist_scales(op), kTileColumns / op.products()},
        body_(plan_.scaled.body),
        deterministic_(deterministic),
        may_hold_(may_hold) {}

  std::optional<EpiloguePlan> run() {
    plan_.stages = body_.stages();
    if (!classify_steps() || !sinks_fit() || !reductions_fit()) return {};
    plan_passes();
    if (!fits_registers()) return {};
    return std::move(plan_);
  }

 private:
  StepKind kind(int32_t step) const { return plan_.kinds[step]; }
  bool is_elementwise(int32_t step) const { return kind(step) >= StepKind::vector; }

  bool classify_steps() {
    std::vector<bool> is_used(body_.steps.size());
    for (const Sink& sink : body_.sinks) is_used[sink.step] = true;
    for (const int32_t factor : plan_.scaled.factors)
      is_used[factor < 0 ? body_.sinks[0].step : factor] = true;
    for (size_t step = is_used.size(); step-- > 0;) {
      for (const int32_t operand : body_.steps[step].in)
        is_used[operand] = is_used[operand] || is_used[step];
    }
    for (size_t number = 0; number < is_used.size(); ++number) {
      const Step& step = body_.steps[number];
      const std::optional<StepKind> found = is_used[number] ? kind_of(step) : StepKind::unused;
      if (!found) return false;
      plan_.kinds.push_back(*found);
      follows_product_.push_back(
          is_elementwise(static_cast<int32_t>(number)) &&
          (step.op == Op::matmul ||
           std::ranges::any_of(step.in, [&](int32_t in) { return follows_product_[in]; })));
    }
    return std::ranges::count(plan_.kinds, StepKind::wide) <= kMostWideSteps;
  }

  std::optional<StepKind> kind_of(const Step& step) const {
    const ColumnMap& map = step.map;
    const Source source = step.op == Op::input ? body_.source_of(step) : Source{};
    const auto only_if = [](bool holds, StepKind kind) {
      return holds ? std::optional(kind) : std::nullopt;
    };
    if (step.op == Op::row_max || source.shift != 0 || (step.op == Op::input && step.is_int))
      return {};
    const bool is_plain = !source.index && !source.is_padded && !is_fp8(source.value.dtype);
    if (step.is_uniform()) return only_if(is_plain, StepKind::uniform);
    if (map.group > 1) {
      const bool groups_fit =
          map.width() == 1 || map.group == kBoxColumns || map.group % kTileColumns == 0;
      return only_if(is_plain && groups_fit && map.period == body_.cols, StepKind::narrow);
    }
    if (map.period % 8 != 0 || map.roll_by % 8 != 0 ||
        (map.roll_group != 0 && plan_.tile_cols % map.roll_group != 0)) {
      return {};
    }
    if (step.op != Op::input) return StepKind::wide;
    if (!step.by_row) {
      return only_if(is_plain && source.value.dtype == DType::f32 && source.value.offset % 2 == 0,
                     StepKind::vector);
    }
    const bool is_bf16 = source.value.dtype == DType::bf16;
    if (map != ColumnMap{body_.cols} || !is_aligned(source.value) || source.first % 16 != 0 ||
        !(is_bf16 || (is_fp8(source.value.dtype) && !source.index))) {
      return {};
    }
    const bool is_fringe =
        source.is_padded && is_bf16 && source.first == 0 && source.value.cols <= kBoxColumns / 2;
    return is_fringe ? StepKind::fringe : StepKind::side;
  }

  bool sinks_fit() {
    int64_t maps = std::ranges::count(plan_.kinds, StepKind::side), transposed = 0;
    for (const Sink& sink : body_.sinks) {
      const bool is_narrow = kind(sink.step) == StepKind::narrow;
      if (!is_narrow && !is_elementwise(sink.step)) return false;
      bool fits = false;
      if (sink.kind == Sink::Kind::store || sink.kind == Sink::Kind::store_transposed) {
        fits = is_narrow ? sink.to.dtype == DType::f32
                         : sink.kind == Sink::Kind::store && sink.to.dtype == DType::bf16 &&
                               is_aligned(sink.to);
      } else if (sink.kind == Sink::Kind::cast) {
        fits = is_aligned(sink.fp8.plain) && is_aligned(sink.fp8.transposed);
      } else if (sink.kind == Sink::Kind::total) {  // added atomically
        fits = !deterministic_ && (sink.to.cols == 1 || sink.to.offset % 2 == 0);
      }
      if (!fits) return false;
      transposed += sink.fp8.transposed ? 1 : 0;
      maps += (sink.fp8.plain || (!is_narrow && sink.kind == Sink::Kind::store) ? 1 : 0);
    }
    plan_.transposes = transposed > 0;
    return transposed <= (plan_.tile_cols == kTileColumns ? 1 : 0) &&
           maps + transposed <= GemmArguments::kMostMaps;
  }

  bool reductions_fit() {
    const int32_t stages = std::ranges::max(plan_.stages);
    if (body_.reduced_group() <= plan_.tile_cols) return stages <= 2;
    plan_.exchanged_sums =
        static_cast<int>(std::ranges::count(body_.steps, Op::row_sum, &Step::op));
    return stages == 1 && body_.reduced_group() == body_.cols && plan_.tile_cols == kTileColumns &&
           body_.cols <= kMostTilesInARow * kTileColumns &&
           plan_.exchanged_sums <= kMostExchangedSums &&
           exchange_bytes(body_.rows, body_.cols, plan_.exchanged_sums) <= 32 * kMiB;
  }

  // Adds what a step needs to the pass, after what earlier passes have carried.
  void require(int32_t step, std::set<int32_t>& steps) {
    if (!is_elementwise(step) || steps.contains(step)) return;
    if (const auto earlier = made_in_.find(step); earlier != made_in_.end()) {
      std::vector<int32_t>& carried = plan_.passes[earlier->second].carried;
      if (std::ranges::count(carried, step) == 0) carried.push_back(step);
      return;
    }
    steps.insert(step);
    for (const int32_t operand : body_.steps[step].in) require(operand, steps);
  }

  std::set<int32_t> steps_of_stage(int32_t stage) {
    std::set<int32_t> steps;
    for (int32_t step = 0; step < std::ssize(body_.steps); ++step) {
      if (is_sum_after(step, stage)) require(body_.steps[step].in[0], steps);
    }
    for (const Sink& sink : body_.sinks) {
      if (plan_.stages[sink.step] == stage) require(sink.step, steps);
    }
    return steps;
  }

  bool is_sum_after(int32_t step, int32_t stage) const {
    return body_.steps[step].op == Op::row_sum && kind(step) != StepKind::unused &&
           plan_.stages[step] == stage + 1;
  }

  std::vector<int32_t> sides_in(const std::set<int32_t>& steps) const {
    std::vector<int32_t> sides;
    std::ranges::copy_if(steps, std::back_inserter(sides),
                         [&](int32_t step) { return kind(step) == StepKind::side; });
    return sides;
  }

  void plan_passes() {
    std::vector<int32_t> first_sides;
    for (int32_t stage = 0; stage <= std::ranges::max(plan_.stages); ++stage) {
      std::set<int32_t> steps = steps_of_stage(stage);
      if (stage == 0) first_sides = sides_in(steps);
      if (may_hold_ && stage == 1 && first_sides.size() == 1 && steps.contains(first_sides[0])) {
        plan_.held = first_sides[0];
        if (plan_.exchanged_sums > 0 && release_held_first(steps)) steps = steps_of_stage(stage);
      }
      add_pass(stage, steps, true);
    }
  }

  // A held side fills 64 registers, so it is used up in a pass of its own before others come in.
  bool release_held_first(const std::set<int32_t>& steps) {
    std::set<int32_t> own;
    for (const int32_t step : steps) {
      const auto is_at_hand = [&](int32_t in) { return !steps.contains(in) || own.contains(in); };
      if (step == plan_.held ||
          (kind(step) != StepKind::side && std::ranges::all_of(body_.steps[step].in, is_at_hand))) {
        own.insert(step);
      }
    }
    std::set<int32_t> needed;
    for (const int32_t step : own) {
      if (follows_product_[step] && depends_on_held(step)) require(step, needed);
    }
    if (needed.empty() || own.size() == steps.size()) return false;
    add_pass(1, needed, false);
    for (Pass& pass : plan_.passes) {
      if (&pass == &plan_.passes.back()) break;
      std::erase_if(pass.carried, [&](int32_t step) {
        return std::ranges::none_of(needed, [&](int32_t user) {
          return std::ranges::count(body_.steps[user].in, step) > 0;
        });
      });
    }
    return true;
  }

  bool depends_on_held(int32_t step) const {
    return step == plan_.held || std::ranges::any_of(body_.steps[step].in, [&](int32_t in) {
             return is_elementwise(in) && !made_in_.contains(in) && depends_on_held(in);
           });
  }

  void add_pass(int32_t stage, const std::set<int32_t>& steps, bool finishes_stage) {
    Pass pass{stage, {{}}};
    const auto finish = [&](int32_t step) {
      if (!finishes_stage) return;
      Segment& segment = pass.segments.back();
      for (int32_t sum = step + 1; sum < std::ssize(body_.steps); ++sum) {
        if (is_sum_after(sum, stage) && body_.steps[sum].in[0] == step) segment.sums.push_back(sum);
      }
      for (size_t sink = 0; sink < body_.sinks.size(); ++sink) {
        if (body_.sinks[sink].step == step && plan_.stages[step] == stage)
          segment.sinks.push_back(sink);
      }
    };
    for (const auto& [step, earlier] : made_in_) {
      if (std::ranges::count(plan_.passes[earlier].carried, step) > 0) finish(step);
    }
    for (const int32_t step : steps) {
      const Segment& last = pass.segments.back();
      const bool is_box = kind(step) == StepKind::side || kind(step) == StepKind::fringe;
      if (is_box && (last.side >= 0 || !last.sinks.empty())) pass.segments.emplace_back();
      if (is_box) pass.segments.back().side = step;
      pass.segments.back().steps.push_back(step);
      finish(step);
      pass.pairs_boxes |= body_.steps[step].map.roll_group > kBoxColumns;
    }
    pass.pairs_boxes &=
        std::ranges::all_of(pass.segments, [](const Segment& one) { return one.side < 0; });
    for (const int32_t step : steps) {
      if (follows_product_[step] && body_.steps[step].op != Op::matmul)
        made_in_[step] = plan_.passes.size();
    }
    plan_.passes.push_back(std::move(pass));
  }

  // An estimate, at the first box of each pass, when the accumulators still fill their registers.
  bool fits_registers() const {
    int lasting = 0;
    for (size_t step = 0; step < body_.steps.size(); ++step) {
      const Step& one = body_.steps[step];
      if (plan_.kinds[step] == StepKind::vector && one.map.period == kTileColumns) lasting += 16;
      if (plan_.kinds[step] == StepKind::narrow && one.op == Op::input) lasting += 4;
    }
    const int carried_registers = plan_.exchanged_sums > 0 ? 128 : 64;
    for (size_t number = 0; number < plan_.passes.size(); ++number) {
      const Pass& pass = plan_.passes[number];
      const bool holds = plan_.held >= 0 && number <= 1;
      int arrays = static_cast<int>(pass.carried.size());
      if (arrays > 0 && reads_product_after(number)) ++arrays;
      const int base = lasting + (holds ? carried_registers / 2 - 16 : 0) +
                       std::max(arrays - 1, 0) * carried_registers;
      for (size_t index = 0; index < pass.segments.size(); ++index) {
        const Segment& segment = pass.segments[index];
        const auto is_vector = [&](int32_t step) { return kind(step) == StepKind::vector; };
        const auto boxes =
            (segment.side >= 0 ? 1 : 0) + std::ranges::count_if(segment.steps, is_vector) +
            std::ranges::count_if(segment.sinks,
                                  [&](size_t sink) { return body_.sinks[sink].to.cols != 1; });
        if (base + 16 * boxes + 32 * std::max(crossing(pass, index) - 1, 0) > kSpareRegisters)
          return false;
      }
    }
    return true;
  }

  bool reads_product_after(size_t pass) const {
    return std::any_of(plan_.passes.begin() + static_cast<ptrdiff_t>(pass) + 1, plan_.passes.end(),
                       [&](const Pass& later) {
                         return std::ranges::any_of(later.segments, [&](const Segment& segment) {
                           return std::ranges::any_of(segment.steps, [&](int32_t step) {
                             return body_.steps[step].op == Op::matmul;
                           });
                         });
                       });
  }

  // How many computed steps up to this segment are read after it.
  int crossing(const Pass& pass, size_t index) const {
    std::set<int32_t> read_later;
    for (size_t later = index + 1; later < pass.segments.size(); ++later) {
      for (const int32_t step : pass.segments[later].steps) {
        read_later.insert(body_.steps[step].in.begin(), body_.steps[step].in.end());
      }
    }
    int count = 0;
    for (size_t earlier = 0; earlier <= index; ++earlier) {
      count +=
          static_cast<int>(std::ranges::count_if(pass.segments[earlier].steps, [&](int32_t step) {
            return kind(step) == StepKind::wide && read_later.contains(step);
          }));
    }
    return count;
  }

  EpiloguePlan plan_;
  const Body& body_;
  bool deterministic_, may_hold_;
  std::vector<bool> follows_product_;
  std::map<int32_t, size_t> made_in_;  // the pass of each step that cannot be made again
};

}  // namespace

int64_t EpiloguePlan::boxes_across() const { return tile_cols / kBoxColumns; }

std::optional<EpiloguePlan> plan_epilogue(const op::Matmul& op, bool deterministic) {
  if (!operands_fit(op)) return {};
  if (op.body) {
    auto plan = Planner(op, deterministic, true).run();
    return plan ? std::move(plan) : Planner(op, deterministic, false).run();
  }
  op::Matmul plain = op;
  plain.body = {.rows = op.m(), .cols = op.n()};
  plain.body.steps.push_back({Op::matmul, {}, {op.n()}, true});
  plain.body.sinks.push_back({.to = op.out});
  return op.accumulate ? std::nullopt : Planner(plain, deterministic, false).run();
}

}  // namespace stoker::codegen
