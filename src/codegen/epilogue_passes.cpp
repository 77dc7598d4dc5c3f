#include <ranges>

#include "codegen/epilogue_text.h"

// In the source, a thread's element j of box `box` in block `block` lies in its row r, and is
// accumulator i of that block.
namespace stoker::codegen {
namespace {

using ir::Op;
using namespace kernels::sm90;

class PassWriter : EpilogueText {
 public:
  PassWriter(const EpiloguePlan& plan, Code& code, Text& text)
      : EpilogueText(plan, code, text),
        is_ragged_(body_.rows % (kClusterBlocks * kTileRows) != 0 ||
                   body_.cols % plan.tile_cols != 0) {
    find_due_stages();
  }

  void write() {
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
    if (has_sides()) text_.line("int taken = 0;");
    if (std::ranges::any_of(body_.sinks, is_column_total)) {
      text_.open("if (column != summed_column)");
      flush_column_totals();
      text_.line("summed_column = column;");
      text_.close();
    }

    if (!spans_tiles()) open_blocks();
    for (size_t pass = 0; pass < plan_.passes.size(); ++pass) {
      const int32_t stage = plan_.passes[pass].stage;
      if (pass == 0 || stage != plan_.passes[pass - 1].stage) write_narrow_steps(stage);
      write_pass(pass);
    }
    if (!spans_tiles()) close_blocks();

    text_.line("writer.flush();");
    for (const Sink& sink : body_.sinks) {
      if (!sink.fp8.transposed) continue;
      text_.line("transposed.write(args.maps[{}], memory, row, column);",
                 map_of(sink.fp8.transposed, true));
    }
    text_.close();
  }

 private:
  // A long epilogue overflows the instruction cache. Where nothing but the accumulators tells the
  // blocks apart, they share their code, and the second's move into the place of the first's.
  bool blocks_share_code() const {
    constexpr size_t kMostShortSteps = 12;
    return !has_sides() && !plan_.transposes && steps_of(StepKind::narrow).empty() &&
           steps_of(StepKind::wide).size() > kMostShortSteps;
  }

  void open_blocks() {
    if (!blocks_share_code()) return text_.open("STOKER_EACH(block, kTileBlocks)");
    static_assert(kTileBlocks == 2);
    text_.line("#pragma unroll 1");
    text_.open("for (int done = 0; done < kTileBlocks; ++done, row += kPanelRows)");
    text_.line("constexpr int block = 0;");
  }

  void close_blocks() {
    if (blocks_share_code())
      text_.line("STOKER_EACH(i, kTileColumns / 2) sums[0][i] = sums[1][i];");
    text_.close();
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

  bool is_ragged_;
  int64_t together_ = 1;  // boxes in one loop of the pass at hand
  std::vector<int32_t> due_;
};

}  // namespace

void write_finish_tile(const EpiloguePlan& plan, Code& code, Text& text) {
  PassWriter(plan, code, text).write();
}

}  // namespace stoker::codegen
