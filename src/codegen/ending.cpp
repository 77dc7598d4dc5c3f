#include "codegen/ending.h"

#include <algorithm>

#include "codegen/pack_writer.h"

namespace stoker::codegen {
namespace {

constexpr int64_t kHeadSize = 128;
constexpr int64_t kRounds = 8;
constexpr PackLayout kLayout{.unit = kHeadSize, .values = 4, .packs = 2, .lanes = 16};
// How many rounds ahead the loads run, for queries, keys and values.
constexpr std::array kAhead{2, 4, 4};
// Of the kernel's own BackwardStorage<128>, which the source checks.
constexpr int kSharedBytes = 227 * 1024;

bool is_wide_load(const Step& step) {
  return step.op == ir::Op::input && step.by_row && step.map.group == 1;
}

bool fits(const Body& body) {
  const auto is_readable = [&](const Step& step) {
    const ColumnMap& map = step.map;
    if (map.roll_group != 0 && step.by_row &&
        (map.roll_group != kHeadSize || map.roll_by != kHeadSize / 2)) {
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
  return (group == 0 || group == kHeadSize) && std::ranges::max(body.stages()) <= 1 &&
         std::ranges::all_of(body.steps, is_readable) &&
         std::ranges::all_of(body.sinks, is_writable) &&
         std::ranges::count_if(body.sources, is_wide) <= 1 && body.sources.size() <= 4 &&
         body.sinks.size() <= 2;
}

void write_ending(const op::AttentionBackward& op, size_t part, Binding& binding, Text& text) {
  const Body& body = op.endings[part];
  const auto staged = [&](const Step& step) -> std::string {
    const char* panel = step.map.roll_group != 0 ? "1 - p" : "p";
    if (step.op == ir::Op::matmul) return fmt::format("gradient(rows, round, {})", panel);
    const bool is_key =
        part == 1 && body.source_of(step).value == op.forward.k && step.map.width() == body.cols;
    return is_key ? fmt::format("keys(rows, round, {})", panel) : "";
  };
  PackWriter writer(body, kLayout, binding, text, staged);
  const int ahead =
      part == 0 && std::ranges::none_of(body.steps, is_wide_load) ? 1 : kAhead.at(part);

  text.line("template <typename Stage>");
  text.open(
      "__device__ __forceinline__ static void {}(const BodyArguments& body, LaneRows rows, "
      "StagedRows keys, Stage stage)",
      std::array{"queries", "keys", "values"}.at(part));
  text.line("const uint32_t lane = rows.lane % {}, unit_start = rows.head * {};", kLayout.lanes,
            kHeadSize);
  writer.write_start(ahead);
  text.open("STOKER_EACH(slot, {})", ahead);
  text.line("[[maybe_unused]] const int at = rows.token(slot);");
  writer.write_fetch();
  text.close();
  text.line("const StagedRows gradient = stage();");
  text.line("#pragma unroll 1");
  text.open("for (int first = 0; first < {}; first += {}) STOKER_EACH(slot, {})", kRounds, ahead,
            ahead);
  text.line("const int round = first + slot, row[] = {{rows.token(round)}};");
  text.line("const bool valid[] = {{round <= rows.last_round}};");
  writer.write_unpack("slot");
  text.open("if (first + {} < {})", ahead, kRounds);
  text.line("[[maybe_unused]] const int at = rows.token(round + {});", ahead);
  writer.write_fetch();
  text.close();
  writer.write_rows();
  text.close();
  writer.write_end();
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
                mapped(step.map, fmt::format("{} * {}", part == 0 ? "head" : "kv_head", kHeadSize)),
                size_of(value.dtype));
      any = true;
    }
  }
  text.close();
  text.line("static constexpr bool kPrefetches = {};", any);
}

}  // namespace

bool endings_fit(const op::AttentionBackward& op) {
  return op.forward.heads.head_size == kHeadSize &&
         std::ranges::all_of(op.endings, [](const Body& body) { return !body || fits(body); });
}

Code generate_endings(const op::AttentionBackward& op) {
  Code code{.shared_bytes = kSharedBytes};
  Text text;
  text.line("#include \"kernels/sm90/attention/backward_kernel.cuh\"");
  text.line(
      "using namespace stoker;\nusing namespace kernels;\nusing namespace generated;\nusing "
      "namespace hopper;");
  text.line("static_assert(sizeof(BackwardStorage<{}>) <= {});", kHeadSize, kSharedBytes);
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
  text.line("run_backward<{}, Ending>(args);", kHeadSize);
  text.close();
  code.source = text.str();
  return code;
}

}  // namespace stoker::codegen
