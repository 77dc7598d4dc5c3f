#include "codegen/row_kernel.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "kernels/generated/arguments.h"

namespace stoker::codegen {
namespace {

using kernels::kScatterChunkRows;
using kernels::kStripRows;

constexpr int64_t kWarp = 32;
constexpr int64_t kPack = 8;
constexpr int64_t kLeastThreads = 128;
constexpr int64_t kMostLanes = 512;
constexpr int64_t kMostPacks = 32;
constexpr int64_t kMostTotals = 8;
constexpr int64_t kMostSources = 24;
// Cards of sm_86, sm_89 and sm_120 give a block 99 KB.
constexpr int64_t kMostStagedBytes = int64_t{96} << 10;
// Enough to fill a large card, and few enough for their partial totals to stay in L2.
constexpr int64_t kTotallingThreads = int64_t{132} * 1024;
constexpr int64_t kMostBlocksDown = 65535;

int64_t power_of_two_from(int64_t size) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
}

bool is_transposed_cast(const Sink& sink) { return static_cast<bool>(sink.fp8.transposed); }

// Each of its elements then needs an address of its own.
bool splits_packs(const Step& step) { return step.map.width() > 1 && step.map.period % kPack != 0; }

PackLayout layout_of(const Body& body) {
  const int64_t group = body.reduced_group();
  PackLayout layout;
  layout.values = body.cols % kPack == 0 && group % kPack == 0 ? kPack : 1;
  layout.unit = group > 0 ? group : std::min(body.cols, kWarp * layout.values);
  const int64_t packs = layout.unit / layout.values;
  layout.packs = ceil_div(packs, kMostLanes);
  layout.lanes =
      packs <= kWarp ? power_of_two_from(packs) : round_up(ceil_div(packs, layout.packs), kWarp);

  // About four loads in flight for each thread cover the latency of memory.
  const int64_t loads = layout.packs * std::ranges::count_if(body.steps, [&](const Step& step) {
                          return step.op == ir::Op::input && step.by_row && step.map.group == 1;
                        });
  layout.rows = loads <= 1 ? 4 : loads <= 3 ? 2 : 1;
  return layout;
}

class RowKernel {
 public:
  RowKernel(const Body& body, const RowPlan& plan)
      : body_(body),
        plan_(plan),
        layout_(plan.layout),
        scatter_(body.find(Sink::Kind::scatter)),
        writer_(body, layout_, code_.binding, text_) {}

  Code write() {
    text_.line("#include \"kernels/generated/packs.cuh\"");
    text_.line("using namespace stoker;\nusing namespace kernels;\nusing namespace generated;");
    // Left to itself, ptxas spills in the busiest kernels to fit one more block.
    const bool has_strips = std::ranges::any_of(body_.sinks, is_transposed_cast);
    const bool is_busy = body_.find(Sink::Kind::total) != nullptr &&
                         (has_strips || layout_.threads > kLeastThreads ||
                          std::ranges::any_of(body_.steps, splits_packs));
    text_.open(
        "extern \"C\" __global__ void __launch_bounds__({}{}) stoker_kernel(const "
        "__grid_constant__ "
        "BodyArguments body)",
        layout_.threads,
        is_busy      ? ", 1"
        : has_strips ? ", kLeastBlocksWithStrips"
                     : "");
    text_.line("const uint32_t lane = threadIdx.x % {};", layout_.lanes);
    text_.line("const uint32_t unit_start = (blockIdx.x * {} + threadIdx.x / {}) * {};",
               plan_.across / layout_.lanes, layout_.lanes, layout_.unit);
    writer_.write_start(layout_.rows);
    for_each_sink(Sink::Kind::total, &RowKernel::start_total);
    for_each_sink(Sink::Kind::cast, &RowKernel::start_strip);
    write_strips();
    for_each_sink(Sink::Kind::total, &RowKernel::finish_total);
    writer_.write_end();
    text_.close();
    code_.source = text_.str();
    code_.shared_bytes = plan_.shared_bytes;
    return std::move(code_);
  }

 private:
  void for_each_sink(Sink::Kind kind, void (RowKernel::*write)(const Sink&, size_t)) {
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      if (body_.sinks[number].kind == kind) (this->*write)(body_.sinks[number], number);
    }
  }

  std::string workspace(size_t sink) {
    return fmt::format("body.at<float>({})", code_.binding.word({{}, plan_.offsets[sink], true}));
  }

  std::string each_element() const {
    return fmt::format("STOKER_EACH(p, {}) STOKER_EACH(i, {})", layout_.packs, layout_.values);
  }

  std::string is_live() const { return layout_.has_idle_lanes ? "live[p]" : "true"; }

  void write_strips() {
    // Narrow rows lie close together, so neighbouring threads take neighbouring ones where they
    // can.
    const bool takes_runs =
        scatter_ != nullptr || std::ranges::any_of(body_.sinks, is_transposed_cast);
    const int64_t stride = takes_runs ? 1 : plan_.down, strip = plan_.down * plan_.run;
    text_.open("for (int strip = blockIdx.y; strip < (body.rows + {}) / {}; strip += gridDim.y)",
               strip - 1, strip);
    text_.line("const int first = strip * {} + threadIdx.y * {};", strip,
               takes_runs ? plan_.run : 1);
    for_each_sink(Sink::Kind::scatter, &RowKernel::start_chunk);
    text_.line("#pragma unroll 1");
    text_.open("for (int done = 0; done < {}; done += {})", plan_.run, layout_.rows);
    text_.line("if (strip * {} + done * {} >= body.rows) break;", strip, stride);
    text_.line("[[maybe_unused]] int row[{0}];\nbool valid[{0}];", layout_.rows);
    text_.open("STOKER_EACH(slot, {})", layout_.rows);
    text_.line("const int place = first + (done + slot) * {};", stride);
    text_.line("valid[slot] = place < body.rows;");
    if (scatter_ != nullptr) {
      text_.line("const int at = row[slot] = coming[slot];");
      text_.line("coming[slot] = order[min(place + {}, body.rows - 1)];", layout_.rows);
    } else if (body_.picks) {
      text_.line("valid[slot] &= {}[min(place, body.rows - 1)] >= 0;",
                 code_.binding.pointer(body_.picks, "const int32_t"));
      text_.line("const int at = row[slot] = valid[slot] ? place : 0;");
    } else {
      text_.line("const int at = row[slot] = min(place, body.rows - 1);");
    }
    writer_.write_fetch();
    text_.close();
    writer_.write_unpack("r");
    writer_.write_rows();
    for_each_sink(Sink::Kind::total, &RowKernel::add_to_total);
    for_each_sink(Sink::Kind::scatter, &RowKernel::add_to_run);
    text_.close();
    for_each_sink(Sink::Kind::cast, &RowKernel::finish_strip);
    text_.close();
  }

  int64_t total_size(const Sink& sink) const {
    return sink.to.cols == 1 ? 1 : layout_.packs * layout_.values;
  }

  void start_total(const Sink& sink, size_t number) {
    text_.line("float total{}[{}] = {{}};", number, total_size(sink));
  }

  void add_to_total(const Sink& sink, size_t number) {
    const std::string element = sink.to.cols == 1 ? "0" : fmt::format("p * {} + i", layout_.values);
    text_.line("STOKER_EACH(r, {}) {} if ({}) total{}[{}] += {};", layout_.rows, each_element(),
               writer_.counts(), number, element, writer_.at(sink.step));
  }

  void finish_total(const Sink& sink, size_t number) {
    if (sink.to.cols == 1) {
      text_.line("across_lanes<{0}, {0}, false>(total{1});", layout_.threads, number);
      text_.line(
          "if (threadIdx.x + threadIdx.y == 0) {}[blockIdx.y * gridDim.x + blockIdx.x] = "
          "total{}[0];",
          workspace(number), number);
      return;
    }
    text_.line("down_block<{}, {}>(total{});", plan_.across, plan_.down, number);
    text_.line(
        "{} if (threadIdx.y == 0 && {}) {}[blockIdx.y * {}L + column[p] + i] = total{}[p * {} + "
        "i];",
        each_element(), is_live(), workspace(number), body_.cols, number, layout_.values);
  }

  int64_t strip_lanes() const { return std::min(plan_.across, kWarp); }

  void start_strip(const Sink& sink, size_t number) {
    if (!sink.fp8.transposed) return;
    text_.line("const Strip<{0}> strip{1}({2} + (threadIdx.x + threadIdx.y * {3}) / {0});",
               strip_lanes(), number, strips_++ * layout_.threads / strip_lanes(), plan_.across);
  }

  void finish_strip(const Sink& sink, size_t number) {
    if (!sink.fp8.transposed) return;
    const std::string end =
        plan_.across > layout_.lanes
            ? std::to_string(body_.cols)
            : fmt::format("min(int(unit_start) + {}, {})", layout_.unit, body_.cols);
    text_.line("strip{}.write({}, {}, first, body.rows, unit_start + lane * {}, {});", number,
               code_.binding.pointer(sink.fp8.transposed, "uint8_t"),
               code_.binding.number(sink.fp8.transposed.pitch()), kPack, end);
  }

  // A run of equal indices is added to the table by the chunk in which it begins. Its parts in
  // later chunks are set aside, and a second kernel adds those in order.
  void start_chunk(const Sink& sink, size_t number) {
    text_.line("const int32_t *order = {}, *keys = {};",
               code_.binding.pointer(sink.order, "const int32_t"),
               code_.binding.pointer(sink.keys, "const int32_t"));
    text_.line("int coming[{}];", layout_.rows);
    text_.line("STOKER_EACH(r, {}) coming[r] = order[min(first + r, body.rows - 1)];",
               layout_.rows);
    text_.line("const int earlier_key = first > 0 && first < body.rows ? keys[first - 1] : -1;");
    text_.line("float* const chunks = {};", workspace(number));
    text_.line("float* const carried = chunks + first / {} * {}L;", kScatterChunkRows, body_.cols);
    text_.open("if (blockIdx.x + threadIdx.x == 0 && first < body.rows)");
    text_.line("const int64_t carried_floats = (body.rows + {}L) / {} * {};", kScatterChunkRows - 1,
               kScatterChunkRows, body_.cols);
    text_.line(
        "reinterpret_cast<int32_t*>(chunks + carried_floats)[first / {}] = keys[first] == "
        "earlier_key ? earlier_key : -1;",
        kScatterChunkRows);
    text_.close();
    text_.line("float run[{}][{}] = {{}};", layout_.packs, layout_.values);
  }

  void add_to_run(const Sink& sink, size_t /*number*/) {
    text_.line("int key[{}];", layout_.rows + 1);
    text_.line(
        "STOKER_EACH(r, {}) key[r] = first + done + r < body.rows ? keys[first + done + r] : -1;",
        layout_.rows + 1);
    text_.open("STOKER_EACH(r, {})", layout_.rows);
    text_.line("{} run[p][i] += {};", each_element(), writer_.at(sink.step));
    text_.line("if (!valid[r] || (key[r] == key[r + 1] && done + r + 1 < {})) continue;",
               plan_.run);
    text_.open("STOKER_EACH(p, {}) if ({})", layout_.packs, is_live());
    text_.line(
        "if (key[r] == earlier_key) Pack<DType::f32, {}>::of([&](int i) {{ return run[p][i]; "
        "}}).store(carried, column[p]);",
        layout_.values);
    const std::string element = fmt::format("int64_t(key[r]) * {} + column[p]", sink.to.pitch());
    const std::string to = code_.binding.pointer(sink.to, "float") + " + " + element;
    if (sink.overwrites) {
      text_.line("else Pack<{}, {}>::of([&](int i) {{ return run[p][i]; }}).store({}, {});",
                 name_in_source(sink.to.dtype), layout_.values, code_.binding.pointer(sink.to),
                 element);
    } else if (writer_.moves_whole_packs({body_.cols}, sink.to)) {
      text_.line("else add_to<{}>({}, run[p]);", layout_.values, to);
    } else {
      text_.line("else STOKER_EACH(i, {}) add_to<1>({} + i, run[p] + i);", layout_.values, to);
    }
    text_.close();
    text_.line("{} run[p][i] = 0;", each_element());
    text_.close();
  }

  const Body& body_;
  const RowPlan& plan_;
  const PackLayout& layout_;
  const Sink* scatter_;
  Code code_;
  Text text_;
  PackWriter writer_;
  int64_t strips_ = 0;
};

}  // namespace

std::optional<RowPlan> plan_rows(const Body& body) {
  RowPlan plan{layout_of(body)};
  PackLayout& layout = plan.layout;
  const int64_t units = ceil_div(body.cols, layout.unit);
  const int64_t block_units =
      std::clamp<int64_t>(kWarp / layout.lanes, 1, power_of_two_from(units));
  plan.across = layout.lanes * block_units;
  plan.down = std::max<int64_t>(kLeastThreads / plan.across, 1);
  plan.blocks_across = ceil_div(units, block_units);
  layout.threads = plan.across * plan.down;
  layout.has_idle_lanes =
      layout.packs * layout.span() * block_units * plan.blocks_across != body.cols;

  const bool scatters = body.find(Sink::Kind::scatter) != nullptr;
  const int64_t transposed = std::ranges::count_if(body.sinks, is_transposed_cast);
  const int64_t totals = std::ranges::count(body.sinks, Sink::Kind::total, &Sink::kind);
  // Short runs keep the rows in flight close together, which DRAM serves faster. Totals and FP8
  // maxima cost something for each block, so they want long ones.
  const bool ends_in_sums = totals > 0 || body.find(Sink::Kind::cast) != nullptr;
  plan.run = scatters              ? kScatterChunkRows
             : transposed > 0      ? kStripRows
             : plan.across < kWarp ? 8
             : ends_in_sums        ? 16
                                   : 4;
  plan.strips = ceil_div(body.rows, plan.down * plan.run);
  plan.most_blocks_down = std::min(
      plan.strips, totals > 0 ? ceil_div(kTotallingThreads, layout.threads * plan.blocks_across)
                              : kMostBlocksDown);
  const int64_t staged_bytes = transposed * layout.threads * kPack * kStripRows;
  plan.shared_bytes = static_cast<int>(staged_bytes);

  const bool are_columns_in_order = block_units == 1 || layout.span() == layout.unit;
  if (layout.packs > kMostPacks || totals > kMostTotals ||
      std::ssize(body.sources) > kMostSources ||
      (body.find(Sink::Kind::cast) != nullptr && layout.values != kPack) ||
      (transposed > 0 && (scatters || layout.packs > 1 || plan.across < 2 ||
                          !are_columns_in_order || staged_bytes > kMostStagedBytes))) {
    return {};
  }
  const int64_t settings = std::ranges::count(body.steps, ir::Op::setting, &Step::op);
  if (settings > kernels::BodyArguments::kMostSettings ||
      2 * std::ssize(body.sources) + 4 * std::ssize(body.sinks) >
          kernels::BodyArguments::kMostWords) {
    return {};
  }

  for (const Sink& sink : body.sinks) {
    int64_t floats = 0;
    if (sink.kind == Sink::Kind::scatter)
      floats = ceil_div(body.rows, kScatterChunkRows) * (body.cols + 1);
    if (sink.kind == Sink::Kind::total) {
      floats = plan.most_blocks_down * (sink.to.cols == 1 ? plan.blocks_across : body.cols);
    }
    plan.offsets.push_back(plan.workspace_bytes);
    plan.workspace_bytes += round_up(floats * size_of(DType::f32), 256);
  }
  return plan;
}

Code generate_rows(const Body& body, const RowPlan& plan) { return RowKernel(body, plan).write(); }

}  // namespace stoker::codegen
