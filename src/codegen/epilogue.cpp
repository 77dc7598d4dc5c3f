#include "codegen/epilogue.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "kernels/sm90/gemm/tiles.h"

// In the source, a thread's element j of box `box` in block `block` lies in its row r, and is
// accumulator i of that block.
namespace stoker::codegen {
namespace {

using ir::Op;
using namespace kernels::sm90;

class EpilogueWriter {
 public:
  EpilogueWriter(const op::Matmul& op, const EpiloguePlan& plan)
      : op_(op),
        plan_(plan),
        body_(plan.body()),
        across_(plan.boxes_across()),
        is_ragged_(body_.rows % (kClusterBlocks * kTileRows) != 0 ||
                   body_.cols % plan.tile_cols != 0) {
    list_boxes();
    find_due_stages();
  }

  Code write() {
    text_.line("#include \"kernels/sm90/gemm/fused_kernel.cuh\"");
    text_.line(
        "using namespace stoker;\nusing namespace kernels;\nusing namespace generated;\nusing "
        "namespace sm90;");
    if (!boxes_.empty()) write_sides();
    text_.open("struct Epilogue");
    text_.line("static constexpr DType kType = {};", name_in_source(op_.a.dtype));
    text_.line("static constexpr ptx::Major kBMajor = ptx::Major::{};",
               op_.transposes_b() ? "k" : "mn");
    text_.line("static constexpr int kProducts = {};", op_.products());
    text_.line("static constexpr bool kMayKeepB = {};",
               may_keep_b(op_.a.dtype, plan_.exchanged_sums));
    write_members();
    write_constructor();
    write_start_tile();
    write_during_stage();
    write_finish_tile();
    write_finish();
    text_.close(";");
    text_.open(
        "extern \"C\" __global__ void __cluster_dims__(kClusterBlocks) "
        "__launch_bounds__(kBlockThreads, 1) stoker_kernel(const __grid_constant__ GemmArguments "
        "args)");
    text_.line("FusedKernel<Epilogue>::run(args);");
    text_.close();
    code_.source = text_.str();
    code_.shared_bytes = kSharedBytes;
    code_.exchanged_sums = plan_.exchanged_sums;
    return std::move(code_);
  }

 private:
  struct SideBox {
    size_t pass;
    int32_t step;
    int64_t block, box;
  };

  const Step& step_at(int32_t step) const { return body_.steps[step]; }
  StepKind kind(int32_t step) const { return plan_.kinds[step]; }
  bool spans_tiles() const { return plan_.exchanged_sums > 0; }
  Binding& binding() { return code_.binding; }

  std::vector<int32_t> steps_of(StepKind wanted) const {
    std::vector<int32_t> steps;
    for (int32_t step = 0; step < std::ssize(body_.steps); ++step) {
      if (kind(step) == wanted) steps.push_back(step);
    }
    return steps;
  }

  size_t map_of(Value value, bool is_transposed = false) {
    auto& matrices = code_.matrices;
    const auto known = std::ranges::find(matrices, value, &Code::Matrix::value);
    if (known != matrices.end()) return known - matrices.begin();
    matrices.push_back({value, is_transposed});
    return matrices.size() - 1;
  }

  bool is_taken(size_t pass, int32_t side) const {
    return side >= 0 && kind(side) == StepKind::side && !(side == plan_.held && pass == 1);
  }

  // In the order that finish_tile takes them.
  void list_boxes() {
    const auto add = [&](size_t pass, int64_t block) {
      for (int64_t box = 0; box < across_; ++box) {
        for (const Segment& segment : plan_.passes[pass].segments) {
          if (is_taken(pass, segment.side)) boxes_.push_back({pass, segment.side, block, box});
        }
      }
    };
    const size_t passes = plan_.passes.size();
    for (size_t turn = 0; turn < passes * kTileBlocks; ++turn) {
      spans_tiles() ? add(turn / kTileBlocks, static_cast<int64_t>(turn % kTileBlocks))
                    : add(turn % passes, static_cast<int64_t>(turn / passes));
    }
    for (const int32_t side : steps_of(StepKind::side)) {
      if (body_.source_of(step_at(side)).index) gathers_.push_back(side);
    }
  }

  // Narrow steps take registers, so each waits until something needs it.
  void find_due_stages() {
    due_.assign(body_.steps.size(), plan_.passes.back().stage);
    const auto read_in = [&](int32_t step, int32_t stage) {
      for (const int32_t operand : step_at(step).in) due_[operand] = std::min(due_[operand], stage);
    };
    for (const Pass& pass : plan_.passes) {
      for (const Segment& segment : pass.segments) {
        for (const int32_t step : segment.steps) read_in(step, pass.stage);
      }
    }
    const std::vector<int32_t> narrow = steps_of(StepKind::narrow);
    for (const int32_t step : narrow | std::views::reverse) {
      if (step_at(step).op == Op::row_sum) due_[step] = plan_.stages[step];
      read_in(step, due_[step]);
    }
  }

  int read_bytes() const { return boxes_.empty() && !plan_.transposes ? 0 : kWarpBytes / 2; }

  void write_sides() {
    int slot_bytes = 0;
    for (const SideBox& box : boxes_) {
      slot_bytes = std::max(slot_bytes, box_bytes(body_.source_of(step_at(box.step)).value.dtype));
    }
    const int count = static_cast<int>(boxes_.size());
    const int slots = std::min({kMostSideSlots, read_bytes() / slot_bytes, count});
    // The main loop leaves registers for three boxes, but a busy epilogue needs them at its start.
    const int spare = plan_.held >= 0 && spans_tiles()       ? 2
                      : is_busy()                            ? 0
                      : steps_of(StepKind::side).size() == 1 ? 3
                                                             : 1;
    text_.open("struct Sides");
    text_.line(
        "static constexpr int kBoxes = {}, kSlots = {}, kSlotBytes = {}, kEarly = {}, kGathers = "
        "{};",
        count, slots, slot_bytes, std::min(count - slots, spare), gathers_.size());
    text_.open("__device__ __forceinline__ static constexpr Side side(int box)");
    for (const SideBox& box : boxes_) {
      const Source& source = body_.source_of(step_at(box.step));
      const auto gather = std::ranges::find(gathers_, box.step) - gathers_.begin();
      text_.line(
          "{}return {{{}, {}, {}, {}, {}, {}, {}}};",
          &box == &boxes_.back() ? "" : fmt::format("if (box == {}) ", &box - boxes_.data()),
          name_in_source(source.value.dtype),
          source.index ? static_cast<size_t>(binding().word({source.value})) : map_of(source.value),
          box.block * kPanelRows, box.box * kBoxColumns - source.first, source.index ? gather : -1,
          source.value.cols, source.value.pitch());
    }
    text_.close();
    text_.close(";");
  }

  // How many values a narrow step has in each of a tile's rows.
  int64_t groups_of(int32_t step) const {
    return step_at(step).map.group == kBoxColumns && body_.cols > kBoxColumns ? across_ : 1;
  }

  bool repeats_in_tile(int32_t vector) const {
    return plan_.tile_cols % step_at(vector).map.period == 0;
  }

  // Side inputs and further results take the registers that would hold it during the main loop.
  bool is_loaded_early(int32_t vector) const {
    const auto is_wide = [&](const Sink& sink) { return kind(sink.step) != StepKind::narrow; };
    return repeats_in_tile(vector) || (boxes_.empty() && steps_of(StepKind::vector).size() == 1 &&
                                       std::ranges::count_if(body_.sinks, is_wide) == 1);
  }

  void write_members() {
    text_.line("const GemmArguments& args;\nconst BodyArguments& body;\nconst WarpMemory memory;");
    text_.line("BoxWriter<{}> writer;", (kWarpBytes - read_bytes()) / box_bytes(DType::bf16));
    if (!boxes_.empty()) text_.line("SideInputs<Sides> sides;");
    text_.line("int row, column;");
    if (std::ranges::any_of(body_.sinks, is_column_total))
      text_.line("int summed_column = ColumnSums::kPastTheEnd;");
    for (const int32_t step : steps_of(StepKind::uniform))
      text_.line("{} v{};", type_of(step_at(step)), step);
    for (const int32_t step : steps_of(StepKind::vector)) {
      if (!is_loaded_early(step)) continue;
      text_.line("float2 v{}[{}];", step, std::min(step_at(step).map.period, plan_.tile_cols) / 8);
    }
    for (const int32_t step : steps_of(StepKind::narrow)) {
      if (step_at(step).op == Op::input) text_.line("float own{}[{}];", step, groups_of(step));
    }
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      const Sink& sink = body_.sinks[number];
      if (sink.kind == Sink::Kind::cast) text_.line("float to_fp8_{0}, amax{0} = 0;", number);
      if (sink.kind != Sink::Kind::total) continue;
      text_.line("{} total{}{{}};", sink.to.cols == 1 ? "float" : "ColumnSums", number);
    }
  }

  std::string factor_of(size_t sink) const {
    const int32_t factor = plan_.scaled.factors[sink];
    return factor < 0 ? "1.0F" : fmt::format("v{}", factor);
  }

  std::string scalar_load(const Step& step, const std::string& element) {
    const Value value = body_.source_of(step).value;
    return fmt::format("Pack<{}, 1>::load({}, {})[0]", name_in_source(value.dtype),
                       binding().pointer(value), element);
  }

  // The two columns that this lane has among the eight from `first` in the tile.
  std::string pair_load(int32_t vector, const std::string& first) {
    const Step& step = step_at(vector);
    const bool is_straight = step.map.period % plan_.tile_cols == 0 && step.map.roll_group == 0;
    const std::string pair =
        repeats_in_tile(vector) ? mapped(step.map, first) + " / 2"
        : is_straight ? fmt::format("{} / 2 + ({}) / 2", mapped(step.map, "column"), first)
                      : mapped(step.map, "column + " + first) + " / 2";
    return fmt::format("load_pair({} + lane_index() % 4 + {})",
                       binding().pointer(body_.source_of(step).value, "const float2"), pair);
  }

  void write_constructor() {
    text_.line(
        "__device__ __forceinline__ Epilogue(const GemmArguments& all, const WarpMemory& own)");
    text_.open("    : args(all), body(all.body), memory(own), writer(own.write_slots({})){}",
               read_bytes(),
               boxes_.empty()
                   ? ""
                   : fmt::format(", sides(all, own.read_slots({}), own.barriers)", read_bytes()));
    for (const int32_t step : steps_of(StepKind::uniform)) {
      const Step& one = step_at(step);
      const std::string value = one.op == Op::input ? scalar_load(one, "0") : computed(step);
      const bool is_loaded = one.op != Op::constant && one.op != Op::setting && !one.is_int;
      text_.line("v{} = {};", step,
                 is_loaded ? fmt::format("in_uniform_register({})", value) : value);
    }
    for (const int32_t step : steps_of(StepKind::vector)) {
      if (!repeats_in_tile(step)) continue;
      text_.line("STOKER_EACH(g, {}) v{}[g] = {};", step_at(step).map.period / 8, step,
                 pair_load(step, "8 * g"));
    }
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      if (const Value scale = body_.sinks[number].fp8.scale) {
        text_.line("to_fp8_{} = in_uniform_register({} * fast_reciprocal(*{}));", number,
                   factor_of(number), binding().pointer(scale, "const float"));
      }
    }
    text_.close();
  }

  void write_start_tile() {
    text_.open("__device__ __forceinline__ void start_tile(int first_row, int first_column)");
    text_.line("row = first_row;\ncolumn = first_column;");
    text_.line(
        "[[maybe_unused]] const int64_t own_row = min(row + own_row_offset(), body.rows - 1);");
    for (size_t number = 0; number < gathers_.size(); ++number) {
      text_.line(
          "sides.indices[{}] = __ldg({} + min(row + lane_index() / kBoxRows * kPanelRows + "
          "lane_index() % kBoxRows, body.rows - 1));",
          number,
          binding().pointer(body_.source_of(step_at(gathers_[number])).index, "const int32_t"));
    }
    for (const int32_t step : steps_of(StepKind::narrow)) {
      const Step& one = step_at(step);
      if (one.op != Op::input) continue;
      const int64_t stride = one.by_row ? body_.source_of(one).value.pitch() : 0;
      text_.line("STOKER_EACH(g, {}) own{}[g] = {};", groups_of(step), step,
                 scalar_load(one, fmt::format("own_row * {} + {}", stride,
                                              mapped(one.map, "column + g * kBoxColumns"))));
    }
    for (const int32_t step : steps_of(StepKind::fringe)) {
      const Value value = body_.source_of(step_at(step)).value;
      text_.line("if (column == 0) prefetch({}, own_row * {});", binding().pointer(value),
                 value.pitch() * size_of(value.dtype));
    }
    for (const int32_t step : steps_of(StepKind::vector)) {
      if (repeats_in_tile(step)) continue;
      if (!is_loaded_early(step)) {
        text_.line("prefetch_to_l1({} + {});",
                   binding().pointer(body_.source_of(step_at(step)).value, "const float"),
                   mapped(step_at(step).map,
                          fmt::format("column + lane_index() * {}", plan_.tile_cols / 32)));
        continue;
      }
      text_.line("STOKER_EACH(g, {}) v{}[g] = {};",
                 std::min(step_at(step).map.period, plan_.tile_cols) / 8, step,
                 pair_load(step, "8 * g"));
    }
    if (!boxes_.empty() && !plan_.transposes) text_.line("sides.start_tile(row, column);");
    text_.close();
  }

  void write_during_stage() {
    text_.open(
        "__device__ __forceinline__ void during_stage([[maybe_unused]] int stage, [[maybe_unused]] "
        "bool is_first)");
    if (!boxes_.empty() && plan_.transposes)
      text_.line("if (is_first) sides.start_tile(row, column);");
    if (!boxes_.empty()) text_.line("sides.during_stage(stage);");
    text_.close();
  }

  // How a step is spelt where r, box and j are in scope.
  std::string read(int32_t step) const {
    if (kind(step) == StepKind::uniform) return fmt::format("v{}", step);
    if (kind(step) == StepKind::narrow)
      return fmt::format("v{}[r][{}]", step, groups_of(step) > 1 ? "box" : "0");
    return spellings_.at(step);
  }

  std::string computed(int32_t step) {
    const Step& one = step_at(step);
    if (one.op == Op::column) return "0";
    std::vector<std::string> in;
    for (const int32_t operand : one.in) in.push_back(read(operand));
    if (one.op == Op::sigmoid && kind(step) == StepKind::wide)
      return fmt::format("fast_sigmoid({})", in[0]);
    return expression(body_, one, in, binding());
  }

  std::string each_row() const {
    return spans_tiles() ? "STOKER_EACH(r, 4)"
                         : "_Pragma(\"unroll\") for (int r = 2 * block; r < 2 * block + 2; ++r)";
  }

  // The narrow steps that are known after `stage` reductions, and their sinks.
  void write_narrow_steps(int32_t stage) {
    int exchanged = 0;
    if (stage > 0 && spans_tiles()) {
      text_.line("sum_across_tiles<{}>(row_sums, args.exchange, row, column);",
                 ceil_div(body_.cols, kTileColumns));
    }
    for (const int32_t step : steps_of(StepKind::narrow)) {
      const Step& one = step_at(step);
      if (due_[step] != stage) continue;
      std::string value;
      if (one.op == Op::row_sum) {
        value = spans_tiles() ? fmt::format("row_sums[{}][r]", exchanged++)
                              : fmt::format("sum_over_row({})", read(step));
      } else if (one.op == Op::input) {
        value = fmt::format("of_row(own{}[box], r)", step);
      } else if (one.op == Op::position) {
        value = position_of("row + row_offset(r)");
      } else if (one.op == Op::column) {
        value = mapped(one.map, "column + box * kBoxColumns");
      } else {
        value = computed(step);
      }
      text_.line("{} STOKER_EACH(box, {}) {} = {};", each_row(), groups_of(step), read(step),
                 value);
    }
    for (const Sink& sink : body_.sinks) {
      if (kind(sink.step) != StepKind::narrow || due_[sink.step] != stage) continue;
      const int64_t group = step_at(sink.step).map.group;
      text_.open("{} STOKER_EACH(box, {})", each_row(), groups_of(sink.step));
      text_.line("const int64_t at = row + row_offset(r);");
      text_.line("const uint32_t first = column + box * kBoxColumns;");
      text_.line(
          "ptx::store_if(lane_index() % 4 == 0 && at < body.rows && first < {} && first % {} == 0, "
          "{} + {}, {});",
          body_.cols, group, binding().pointer(sink.to, "float"),
          sink.kind == Sink::Kind::store_transposed
              ? fmt::format("first / {} * {} + at", group, binding().number(sink.to.pitch()))
              : fmt::format("at * {} + first / {}", sink.to.pitch(), group),
          read(sink.step));
      text_.close();
    }
  }

  std::string partial_sum(int32_t sum) const {
    if (!spans_tiles()) return read(sum);
    const std::vector<int32_t> narrow = steps_of(StepKind::narrow);
    return fmt::format("row_sums[{}][r]", std::ranges::count_if(narrow, [&](int32_t step) {
                         return step < sum && step_at(step).op == Op::row_sum;
                       }));
  }

  void write_finish_tile() {
    text_.open(
        "__device__ __forceinline__ void finish_tile(float (&sums)[kTileBlocks][kTileColumns / "
        "2])");
    for (const int32_t step : steps_of(StepKind::narrow)) {
      text_.line("{} v{}[4][{}] = {{}};", type_of(step_at(step)), step, groups_of(step));
    }
    for (const Pass& pass : plan_.passes) {
      for (const int32_t step : pass.carried)
        text_.line("float carried{}[kTileBlocks][{}];", step, plan_.tile_cols / 2);
    }
    if (spans_tiles()) text_.line("float row_sums[{}][4] = {{}};", plan_.exchanged_sums);
    if (plan_.held >= 0) text_.line("Box held[kTileBlocks][{}];", across_);
    if (plan_.transposes) text_.line("TransposedTile transposed;");
    if (!boxes_.empty()) text_.line("int taken = 0;");
    if (std::ranges::any_of(body_.sinks, is_column_total)) {
      text_.open("if (column != summed_column)");
      flush_column_totals();
      text_.line("summed_column = column;");
      text_.close();
    }

    if (!spans_tiles()) text_.open("STOKER_EACH(block, kTileBlocks)");
    for (size_t pass = 0; pass < plan_.passes.size(); ++pass) {
      const int32_t stage = plan_.passes[pass].stage;
      if (pass == 0 || stage != plan_.passes[pass - 1].stage) write_narrow_steps(stage);
      write_pass(pass);
    }
    if (!spans_tiles()) text_.close();

    text_.line("writer.flush();");
    for (const Sink& sink : body_.sinks) {
      if (!sink.fp8.transposed) continue;
      text_.line("transposed.write(args.maps[{}], memory, row, column);",
                 map_of(sink.fp8.transposed, true));
    }
    text_.close();
  }

  static bool is_column_total(const Sink& sink) {
    return sink.kind == Sink::Kind::total && sink.to.cols > 1;
  }
  bool is_busy() const {
    return std::ranges::count(body_.sinks, Sink::Kind::total, &Sink::kind) > 1;
  }

  void flush_column_totals() {
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      const Sink& sink = body_.sinks[number];
      if (!is_column_total(sink)) continue;
      text_.line("total{}.flush<{}>(summed_column, {}, {}, {});", number, across_,
                 binding().pointer(sink.to, "float"), body_.cols, factor_of(number));
    }
  }

  void write_pass(size_t number) {
    const Pass& pass = plan_.passes[number];
    const Segment& last = pass.segments.back();
    if (last.steps.empty() && last.sums.empty() && last.sinks.empty()) return;
    together_ = pass.pairs_boxes ? across_ : 1;
    text_.open("{}STOKER_EACH(boxes, {})", spans_tiles() ? "STOKER_EACH(block, kTileBlocks) " : "",
               across_ / together_);
    for (size_t segment = 0; segment < pass.segments.size(); ++segment)
      write_segment(number, segment);
    text_.close();
    for (const int32_t step : pass.carried)
      spellings_[step] = fmt::format("carried{}[block][i]", step);
  }

  bool is_read_after(const Pass& pass, size_t segment, int32_t step) const {
    return std::any_of(pass.segments.begin() + static_cast<ptrdiff_t>(segment) + 1,
                       pass.segments.end(), [&](const Segment& later) {
                         return std::ranges::any_of(later.steps, [&](int32_t user) {
                           return std::ranges::count(step_at(user).in, step) > 0;
                         });
                       });
  }

  void write_take(size_t pass, int32_t side) {
    const Value value = body_.source_of(step_at(side)).value;
    if (kind(side) == StepKind::fringe) {
      text_.line(
          "const Box box{} = load_narrow_box<{}>({}, {}, row + block * kPanelRows, body.rows, "
          "boxes == 0 && column == 0);",
          side, value.cols, binding().pointer(value, "const uint16_t"), value.pitch());
    } else if (!is_taken(pass, side)) {
      // Or the first pass's unpacked copies would be kept, and spill.
      text_.line("Box box{0} = held[block][boxes];\nptx::pin_registers(box{0}.pairs);", side);
    } else {
      text_.line("const Box box{} = {}sides.take(taken++);", side,
                 side == plan_.held && pass == 0 ? "held[block][boxes] = " : "");
    }
  }

  // A leaf's element, which needs no variable.
  std::string leaf(int32_t step) {
    const Step& one = step_at(step);
    const std::string eight = "i / 4 * 8";  // the first of the eight columns that hold it
    if (one.op == Op::matmul) {
      const ColumnMap within{plan_.tile_cols, 1, one.map.roll_group, one.map.roll_by};
      return fmt::format("sums[block][{} + {} / 2 + i % 4]", one.integer * plan_.tile_cols / 2,
                         mapped(within, eight));
    }
    if (one.op == Op::column) {
      return fmt::format("int64_t({} + lane_index() % 4 * 2 + i % 2)",
                         mapped(one.map, repeats_in_tile(step) ? eight : "column + " + eight));
    }
    if (kind(step) != StepKind::vector) {
      return fmt::format("box{}.at<{}>(j)", step, name_in_source(body_.source_of(one).value.dtype));
    }
    const std::string pair =
        !is_loaded_early(step)
            ? fmt::format("columns{}[b][j / 4]", step)
            : fmt::format("v{}[i / 4 % {}]", step, std::min(one.map.period, plan_.tile_cols) / 8);
    return fmt::format("(i % 2 ? {0}.y : {0}.x)", pair);
  }

  void write_segment(size_t pass_number, size_t index) {
    const Pass& pass = plan_.passes[pass_number];
    const Segment& segment = pass.segments[index];
    for (const int32_t step : segment.steps) {
      if (kind(step) != StepKind::vector || is_loaded_early(step)) continue;
      text_.line("float2 columns{}[{}][8];", step, together_);
      text_.line("STOKER_EACH(b, {0}) STOKER_EACH(g, 8) columns{1}[b][g] = {2};", together_, step,
                 pair_load(step, fmt::format("(boxes * {} + b) * kBoxColumns + 8 * g", together_)));
    }
    if (segment.side >= 0) write_take(pass_number, segment.side);
    std::vector<int32_t> kept;
    std::ranges::copy_if(segment.steps, std::back_inserter(kept), [&](int32_t step) {
      return !step_at(step).in.empty() && is_read_after(pass, index, step);
    });
    for (const int32_t step : kept)
      text_.line("{} kept{}[{}][kBoxValues];", type_of(step_at(step)), step, together_);
    for (const size_t sink : segment.sinks) {
      text_.line("{} out{}[{}]{};", is_total(sink) ? "float" : "Box", sink, together_,
                 is_total(sink) ? "[kBoxPairs] = {}" : "");
    }

    text_.open("STOKER_EACH(p, kBoxPairs) STOKER_EACH(b, {})", together_);
    text_.line("[[maybe_unused]] const int box = boxes * {} + b, r = 2 * block + p % 2;",
               together_);
    if (is_ragged_) {
      text_.line(
          "[[maybe_unused]] const bool is_real = row + row_offset(r) < body.rows && column + box * "
          "kBoxColumns + p / 2 * 8 < {};",
          body_.cols);
    }
    for (const size_t sink : segment.sinks) text_.line("float pair{}[2];", sink);
    text_.open("STOKER_EACH(odd, 2)");
    text_.line("[[maybe_unused]] const int j = 2 * p + odd, i = box * kBoxValues + j;");
    for (const int32_t step : segment.steps) {
      if (step_at(step).in.empty()) {
        spellings_[step] = leaf(step);
        continue;
      }
      text_.line("const {} v{} = {};", type_of(step_at(step)), step, computed(step));
      spellings_[step] = fmt::format("v{}", step);
      if (std::ranges::count(kept, step) > 0) text_.line("kept{0}[b][j] = v{0};", step);
    }
    for (const int32_t step : segment.steps) {
      if (std::ranges::count(pass.carried, step) > 0)
        text_.line("carried{}[block][i] = {};", step, read(step));
    }
    for (const int32_t sum : segment.sums)
      text_.line("{} += {};", partial_sum(sum), if_real(step_at(sum).in[0]));
    for (const size_t sink : segment.sinks)
      text_.line("pair{}[odd] = {};", sink, if_real(body_.sinks[sink].step));
    text_.close();
    for (const size_t sink : segment.sinks) write_pair(sink);
    text_.close();

    // A column total's shuffles hold the order already, and more of them make ptxas spill.
    const bool settles = spans_tiles() && std::ranges::none_of(body_.sinks, is_column_total);
    for (const int32_t sum : segment.sums) {
      if (settles)
        text_.line("STOKER_EACH(lower, 2) {{ const int r = 2 * block + lower; settle({}); }}",
                   partial_sum(sum));
    }
    for (const int32_t step : kept) spellings_[step] = fmt::format("kept{}[b][j]", step);
    for (const size_t sink : segment.sinks) write_boxes(sink);
  }

  bool is_total(size_t sink) const { return body_.sinks[sink].kind == Sink::Kind::total; }

  std::string if_real(int32_t step) const {
    return is_ragged_ ? fmt::format("is_real ? {} : 0", read(step)) : read(step);
  }

  void write_pair(size_t number) {
    const Sink& sink = body_.sinks[number];
    if (sink.kind == Sink::Kind::store) {
      text_.line("out{0}[b].pairs[p] = ptx::pack_bf16(pair{0}[0], pair{0}[1]);", number);
    } else if (sink.kind == Sink::Kind::cast) {
      text_.line(
          "out{0}[b].pairs[p] = to_fp8_pair<{1}>(pair{0}[0] * to_fp8_{0}, pair{0}[1] * "
          "to_fp8_{0});",
          number, name_in_source((sink.fp8.plain ? sink.fp8.plain : sink.fp8.transposed).dtype));
      text_.line(
          fmt::runtime(
              plan_.scaled.is_nonnegative[sink.step]
                  ? "amax{0} = largest_positive(amax{0}, pair{0}[0], pair{0}[1]);"
                  : "amax{0} = maximum(amax{0}, maximum(fabsf(pair{0}[0]), fabsf(pair{0}[1])));"),
          number);
    } else if (sink.to.cols == 1) {
      text_.line("STOKER_EACH(odd, 2) out{0}[b][odd] += pair{0}[odd];", number);
    } else {
      text_.line(
          "STOKER_EACH(odd, 2) out{0}[b][p / 2 * 2 + odd] = pair{0}[odd] + (p % 2 ? out{0}[b][p / "
          "2 * 2 + odd] : -0.0F);",
          number);
    }
  }

  void write_boxes(size_t number) {
    const Sink& sink = body_.sinks[number];
    const std::string box = fmt::format("boxes * {} + b", together_);
    const auto write = [&](const char* format, Value to) {
      text_.line(
          "writer.write_{}(out{}[b], args.maps[{}], row + block * kPanelRows, column + ({}) * "
          "kBoxColumns);",
          format, number, map_of(to), box);
    };
    text_.open("STOKER_EACH(b, {})", together_);
    if (sink.kind == Sink::Kind::store) write("bf16", sink.to);
    if (sink.fp8 && spans_tiles()) text_.line("settle(amax{});", number);
    if (sink.fp8.plain) write("fp8", sink.fp8.plain);
    if (sink.fp8.transposed) text_.line("transposed.put(block, {}, out{}[b]);", box, number);
    if (is_total(number) && sink.to.cols == 1)
      text_.line("total{0} += out{0}[b][0] + out{0}[b][1];\nsettle(total{0});", number);
    if (is_total(number) && sink.to.cols > 1)
      text_.line("total{0}.add({1}, out{0}[b]);", number, box);
    text_.close();
  }

  void write_finish() {
    text_.open("__device__ __forceinline__ void finish()");
    flush_column_totals();
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      const Sink& sink = body_.sinks[number];
      if (sink.kind == Sink::Kind::cast) {
        text_.line("raise_amax({}, amax{} * fabsf({}));",
                   binding().pointer(sink.fp8.scale, "Fp8Scale"), number, factor_of(number));
      } else if (is_total(number) && sink.to.cols == 1) {
        text_.line("add_to_total({}, total{} * {});", binding().pointer(sink.to, "float"), number,
                   factor_of(number));
      }
    }
    text_.line("writer.drain();");
    text_.close();
  }

  const op::Matmul& op_;
  const EpiloguePlan& plan_;
  const Body& body_;
  int64_t across_;
  bool is_ragged_;
  int64_t together_ = 1;  // boxes in one loop of the pass at hand
  std::vector<SideBox> boxes_;
  std::vector<int32_t> gathers_, due_;
  std::map<int32_t, std::string> spellings_;
  Code code_;
  Text text_;
};

}  // namespace

Code generate_epilogue(const op::Matmul& op, const EpiloguePlan& plan) {
  return EpilogueWriter(op, plan).write();
}

}  // namespace stoker::codegen
