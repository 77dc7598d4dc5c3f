#include "codegen/ending.h"

#include <algorithm>

#include "codegen/pack_writer.h"
#include "kernels/sm90/attention/layout.h"

namespace stoker::codegen {
namespace {

constexpr int64_t kLaneChannels = 4;  // in each half of a head
constexpr int64_t kWarpRows = 16;
constexpr int64_t kRoundsAhead = 2;  // that the loads run
// Of the kernel's own BackwardStorage, which the source checks.
constexpr int kSharedBytes = 227 * 1024;

// A rotation's pairs lie half a head apart, and so meet in one lane.
PackLayout lanes_for(int64_t head_size) {
  return {.unit = head_size,
          .values = kLaneChannels,
          .packs = 2,
          .lanes = head_size / (2 * kLaneChannels)};
}

bool is_wide_load(const Step& step) {
  return step.op == ir::Op::input && step.by_row && step.map.group == 1;
}

bool fits(const Body& body, int64_t head_size) {
  const auto is_readable = [&](const Step& step) {
    const ColumnMap& map = step.map;
    // Another roll would read and compute its values twice, and a kernel of its own is then faster.
    if (map.roll_group != 0 && step.by_row &&
        (map.roll_group != head_size || map.roll_by != head_size / 2)) {
      return false;
    }
    if (step.op != ir::Op::input) return true;
    const Source& source = body.source_of(step);
    return !source.index && source.shift == 0 && !source.is_padded &&
           (!is_wide_load(step) || source.value.dtype == DType::bf16);
  };
  const auto is_writable = [&](const Sink& sink) {
    return (sink.kind == Sink::Kind::store && body.steps[sink.step].map.group == 1) ||
           (sink.kind == Sink::Kind::cast && !sink.fp8.transposed);
  };
  const auto is_wide = [&](const Source& source) {
    return source.value.rows == body.rows && source.value.cols == body.cols;
  };
  const int64_t group = body.reduced_group();
  return (group == 0 || group == head_size) && std::ranges::max(body.stages()) <= 1 &&
         std::ranges::all_of(body.steps, is_readable) &&
         std::ranges::all_of(body.sinks, is_writable) &&
         std::ranges::count_if(body.sources, is_wide) <= 1 && body.sources.size() <= 4 &&
         body.sinks.size() <= 2;
}

void write_ending(const op::AttentionBackward& op, size_t part, Binding& binding, Text& text) {
  const Body& body = op.endings[part];
  const PackLayout layout = lanes_for(op.forward.heads.head_size);
  const auto staged = [&](const Step& step) -> std::string {
    const bool is_key = step.op == ir::Op::input && part == 1 &&
                        body.source_of(step).value == op.forward.k && step.map.width() == body.cols;
    if (step.op != ir::Op::matmul && !is_key) return "";
    return fmt::format(
        "{}.load<{}>(rows.first_row() + round, {})", is_key ? "keys" : "gradient", layout.values,
        mapped({layout.unit, 1, step.map.roll_group, step.map.roll_by}, "within[p]"));
  };
  PackWriter writer(body, layout, binding, text, staged);
  const int64_t rounds = layout.lanes / 2;
  const int64_t ahead =
      part == 0 && std::ranges::none_of(body.steps, is_wide_load) ? 1 : kRoundsAhead;

  text.line("template <typename Stage>");
  text.open(
      "__device__ __forceinline__ static void {}(const BodyArguments& body, LaneRows<{}, {}> rows, "
      "StagedRows keys, Stage stage)",
      std::array{"queries", "keys", "values"}.at(part), layout.lanes,
      op.forward.heads.length % kWarpRows != 0);
  text.line("const uint32_t lane = rows.lane % {}, unit_start = rows.head * {};", layout.lanes,
            layout.unit);
  writer.write_start(ahead);
  text.open("STOKER_EACH(slot, {})", ahead);
  text.line("[[maybe_unused]] const int at = rows.token(slot);");
  writer.write_fetch();
  text.close();
  text.line("const StagedRows gradient = stage();");
  text.line("#pragma unroll{}", part == 0 ? " 1" : "");  // dQ's warps have few registers
  text.open("for (int first = 0; first < {}; first += {}) STOKER_EACH(slot, {})", rounds, ahead,
            ahead);
  text.line("const int round = first + slot, row[] = {{rows.token(round)}};");
  text.line("const bool valid[] = {{rows.exists(round)}};");
  writer.write_unpack("slot");
  text.open("if (first + {} < {})", ahead, rounds);
  text.line("[[maybe_unused]] const int at = rows.token(round + {});", ahead);
  writer.write_fetch();
  text.close();
  writer.write_rows();
  text.close();
  writer.write_end("rows.lane");
  text.close();
}

// What the endings read for each head comes from DRAM, so the loading warp asks for it early.
void write_prefetch(const op::AttentionBackward& op, Binding& binding, Text& text) {
  bool any = false;
  text.open(
      "__device__ static void prefetch_rows(const BodyArguments& body, int64_t row, int head, int "
      "kv_head)");
  for (size_t part = 0; part < op.endings.size(); ++part) {
    const Body& body = op.endings[part];
    for (const Step& step : body.steps) {
      if (step.op != ir::Op::input || !step.by_row || is_wide_load(step)) continue;
      const Value value = body.source_of(step).value;
      text.line("prefetch({}, (row * {} + {}) * {});", binding.pointer(value), value.pitch(),
                mapped(step.map, fmt::format("{} * {}", part == 0 ? "head" : "kv_head",
                                             op.forward.heads.head_size)),
                size_of(value.dtype));
      any = true;
    }
  }
  text.close();
  text.line("static constexpr bool kPrefetches = {};", any);
}

}  // namespace

bool endings_fit(const op::AttentionBackward& op) {
  const int64_t size = op.forward.heads.head_size;
  // Any other size would leave lanes idle, and a kernel of its own is then faster.
  return (size == 32 || size == 64 || size == 128) &&
         std::ranges::all_of(op.endings,
                             [&](const Body& body) { return !body || fits(body, size); });
}

Code generate_endings(const op::AttentionBackward& op) {
  const int kernel_size =
      kernels::hopper::stored_width(static_cast<int>(op.forward.heads.head_size));
  Code code{.shared_bytes = kSharedBytes};
  Text text;
  text.line("#include \"kernels/sm90/attention/backward_kernel.cuh\"");
  text.line(
      "using namespace stoker;\nusing namespace kernels;\nusing namespace generated;\nusing "
      "namespace hopper;");
  text.line("static_assert(sizeof(BackwardStorage<{}>) <= {});", kernel_size, kSharedBytes);
  text.open("struct Ending");
  text.line("static constexpr bool kTakesQueries = {}, kTakesKeys = {}, kTakesValues = {};",
            static_cast<bool>(op.endings[0]), static_cast<bool>(op.endings[1]),
            static_cast<bool>(op.endings[2]));
  for (size_t part = 0; part < op.endings.size(); ++part) {
    if (op.endings[part]) write_ending(op, part, code.binding, text);
  }
  write_prefetch(op, code.binding, text);
  text.close(";");
  text.open(
      "extern \"C\" __global__ void __launch_bounds__(kBackwardThreads, 1) stoker_kernel(const "
      "__grid_constant__ BackwardArguments args)");
  text.line("run_backward<{}, Ending>(args);", kernel_size);
  text.close();
  code.source = text.str();
  return code;
}

}  // namespace stoker::codegen
