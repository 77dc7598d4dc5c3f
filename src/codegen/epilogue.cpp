#include "codegen/epilogue.h"

#include "codegen/epilogue_text.h"

namespace stoker::codegen {
namespace {

using ir::Op;
using namespace kernels::sm90;

class EpilogueWriter : EpilogueText {
 public:
  EpilogueWriter(const op::Matmul& op, const EpiloguePlan& plan, Code& code, Text& text)
      : EpilogueText(plan, code, text), op_(op) {
    list_boxes();
  }

  void write() {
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
    write_finish_tile(plan_, code_, text_);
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
  }

 private:
  struct SideBox {
    size_t pass;
    int32_t step;
    int64_t block, box;
  };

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

  std::string scalar_load(const Step& step, const std::string& element) {
    const Value value = body_.source_of(step).value;
    return fmt::format("Pack<{}, 1>::load({}, {})[0]", name_in_source(value.dtype),
                       binding().pointer(value), element);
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

  bool is_busy() const {
    return std::ranges::count(body_.sinks, Sink::Kind::total, &Sink::kind) > 1;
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
  std::vector<SideBox> boxes_;
  std::vector<int32_t> gathers_;
};

}  // namespace

Code generate_epilogue(const op::Matmul& op, const EpiloguePlan& plan) {
  Code code;
  Text text;
  EpilogueWriter(op, plan, code, text).write();
  return code;
}

}  // namespace stoker::codegen
