#include "codegen/pack_writer.h"

#include <algorithm>

namespace stoker::codegen {

using ir::Op;

PackWriter::PackWriter(const Body& body, const PackLayout& layout, Binding& binding, Text& text,
                       Staged staged)
    : body_(body), layout_(layout), binding_(&binding), text_(&text), staged_(std::move(staged)) {}

PackWriter::Extent PackWriter::extent_of(const Step& step) const {
  const bool is_single = step.map.width() == 1 || step.map.group % layout_.unit == 0;
  return {step.by_row ? layout_.rows : 1, is_single ? 1 : layout_.packs,
          is_single || step.map.group % layout_.values == 0 ? 1 : layout_.values};
}

std::string PackWriter::loops(const Extent& extent) {
  std::string text;
  for (const auto& [index, count] :
       {std::pair{'r', extent.rows}, {'p', extent.packs}, {'i', extent.values}}) {
    if (count > 1) text += fmt::format("STOKER_EACH({}, {}) ", index, count);
  }
  return text;
}

std::string PackWriter::at(int32_t step) const {
  const auto [rows, packs, values] = extent_of(body_.steps[step]);
  return fmt::format("v{}[{}][{}][{}]", step, rows > 1 ? 'r' : '0', packs > 1 ? 'p' : '0',
                     values > 1 ? 'i' : '0');
}

std::string PackWriter::counts() const {
  return layout_.has_idle_lanes ? "valid[r] && live[p]" : "valid[r]";
}

bool PackWriter::rolls_packs(const ColumnMap& map) const {
  return map.roll_group == layout_.unit && map.roll_by % layout_.span() == 0 &&
         !layout_.has_idle_lanes;
}

std::string PackWriter::rolled_pack(const ColumnMap& map) const {
  return fmt::format("(p + {}) % {}", map.roll_by / layout_.span(), layout_.packs);
}

// The load that has the same packs as this one, in another order.
std::optional<int32_t> PackWriter::unrolled_twin(const Step& step) const {
  const auto twin = std::ranges::find_if(body_.steps, [&](const Step& other) {
    return other.op == step.op && other.integer == step.integer &&
           other.map == ColumnMap{step.map.period};
  });
  if (!rolls_packs(step.map) || twin == body_.steps.end() || &*twin > &step) return {};
  return static_cast<int32_t>(twin - body_.steps.begin());
}

// Columns that are equal are spelt alike, so that the compiler sees what two packs share.
std::string PackWriter::column_for(const ColumnMap& map, const std::string& element) const {
  ColumnMap rest = map;
  std::string pack = "p";
  if (rolls_packs(map)) {
    pack = rolled_pack(map);
    rest.roll_group = rest.roll_by = 0;
  }
  if (layout_.span() % map.period == 0) pack = "0";
  const char* columns = layout_.unit % map.period == 0 ? "within" : "column";
  const std::string column = fmt::format("{}[{}] + {}", columns, pack, element);
  return rest == ColumnMap{body_.cols} ? column : mapped(rest, column);
}

bool PackWriter::moves_whole_packs(const ColumnMap& map, Value value, int64_t first) const {
  const auto divides = [&](int64_t size) { return size % layout_.values == 0; };
  return map.group == 1 &&
         std::ranges::all_of(std::array{map.period, map.roll_group, map.roll_by, value.offset,
                                        value.pitch(), value.cols, first},
                             divides);
}

bool PackWriter::is_vector_load(const Step& step) const {
  const Source& source = body_.source_of(step);
  return moves_whole_packs(step.map, source.value, source.first);
}

bool PackWriter::is_fetched(const Step& step) const {
  return step.op == Op::input && step.by_row && !unrolled_twin(step) &&
         (!staged_ || staged_(step).empty());
}

// The pack p of a load, or if it is not a vector load its element i.
std::string PackWriter::read(const Step& step, const std::string& row) const {
  const Source& source = body_.source_of(step);
  const bool is_vector = is_vector_load(step);
  std::string column = column_for(step.map, is_vector ? "0" : "i"), from = row, exists;
  if (source.index) from = binding_->pointer(source.index, "const int32_t") + "[" + row + "]";
  if (source.shift != 0) {
    from = fmt::format("{} - ({})", row, source.shift);
    exists =
        fmt::format(", uint64_t({} - ({})) < body.length.value()", position_of(row), source.shift);
  }
  if (source.is_padded) {
    column = fmt::format("uint32_t({} - {})", column, source.first);
    exists = fmt::format(", {} < {}", column, source.value.cols);
  }
  return fmt::format("Pack<{}, {}>::load({}, int64_t({}) * {} + {}{})",
                     name_in_source(source.value.dtype), is_vector ? layout_.values : 1,
                     binding_->pointer(source.value), from, step.by_row ? source.value.pitch() : 0,
                     column, exists);
}

std::string PackWriter::scaled(const Step& step, const std::string& value) const {
  return body_.source_of(step).scale ? fmt::format("{} * scale{}", value, step.integer) : value;
}

void PackWriter::declare(int32_t step) {
  const auto [rows, packs, values] = extent_of(body_.steps[step]);
  text_->line("{} v{}[{}][{}][{}];", type_of(body_.steps[step]), step, rows, packs, values);
}

void PackWriter::write_start(int64_t slots) {
  Text& text = *text_;
  text.line("[[maybe_unused]] constexpr int r = 0, p = 0, i = 0;  // where no loop has them");
  text.line("uint32_t within[{0}], column[{0}];", layout_.packs);
  text.line("[[maybe_unused]] bool live[{}];", layout_.packs);
  text.open("STOKER_EACH(p, {})", layout_.packs);
  text.line("within[p] = (p * {} + lane) * {};", layout_.lanes, layout_.values);
  text.line("column[p] = unit_start + within[p];");
  if (layout_.has_idle_lanes) {
    text.line("live[p] = within[p] < {} && column[p] < {};", layout_.unit, body_.cols);
    text.line("if (!live[p]) within[p] = column[p] = 0;");
  }
  text.close();

  for (size_t number = 0; number < body_.sources.size(); ++number) {
    if (const Value scale = body_.sources[number].scale) {
      text.line("const float scale{} = *{};", number, binding_->pointer(scale, "const float"));
    }
  }
  for (size_t number = 0; number < body_.sinks.size(); ++number) {
    if (const Value scale = body_.sinks[number].fp8.scale) {
      text.line("const float to_fp8_{} = fast_reciprocal(*{});", number,
                binding_->pointer(scale, "const float"));
      text.line("float amax{} = 0;", number);
    }
  }
  for (int32_t number = 0; number < std::ssize(body_.steps); ++number) {
    const Step& step = body_.steps[number];
    if (is_fetched(step)) {
      const bool is_vector = is_vector_load(step);
      const Extent extent = extent_of(step);
      text.line("Pack<{}, {}> fetched{}[{}][{}][{}];",
                name_in_source(body_.source_of(step).value.dtype), is_vector ? layout_.values : 1,
                number, slots, extent.packs, is_vector ? 1 : extent.values);
    } else if (!step.by_row && ir::is_reduction(step.op)) {
      write_reductions(step.op, {number});
    } else if (!step.by_row) {
      write_step(number);
    }
  }
}

void PackWriter::write_fetch() {
  for (size_t number = 0; number < body_.steps.size(); ++number) {
    const Step& step = body_.steps[number];
    if (!is_fetched(step)) continue;
    const Extent extent = extent_of(step);
    text_->line("STOKER_EACH(p, {}) STOKER_EACH(i, {}) fetched{}[slot][p][i] = {};", extent.packs,
                is_vector_load(step) ? 1 : extent.values, number, read(step, "at"));
  }
}

void PackWriter::write_unpack(const std::string& slot) {
  for (int32_t number = 0; number < std::ssize(body_.steps); ++number) {
    const Step& step = body_.steps[number];
    if (!is_fetched(step)) continue;
    declare(number);
    const char* element = is_vector_load(step) ? "[0][i]" : "[i][0]";
    text_->line("{}{} = {};", loops(extent_of(step)), at(number),
                scaled(step, fmt::format("fetched{}[{}][p]{}", number, slot, element)));
  }
}

void PackWriter::write_step(int32_t number) {
  const Step& step = body_.steps[number];
  std::string value;
  if (step.op == Op::matmul || (step.op == Op::input && step.by_row)) {
    const std::optional<int32_t> twin = unrolled_twin(step);
    value =
        twin ? fmt::format("v{}[r][{}][i]", *twin, rolled_pack(step.map)) : staged_(step) + "[i]";
  } else if (step.op == Op::input) {
    value = scaled(step, read(step, "0") + (is_vector_load(step) ? "[i]" : "[0]"));
  } else if (step.op == Op::position) {
    value = position_of("row[r]");
  } else if (step.op == Op::column) {
    value = column_for(step.map, "i");
  } else {
    std::vector<std::string> in;
    for (const int32_t operand : step.in) in.push_back(at(operand));
    value = expression(body_, step, in, *binding_);
  }
  declare(number);
  text_->line("{}{} = {};", loops(extent_of(step)), at(number), value);
}

// Reductions that are ready together share their exchange between lanes.
void PackWriter::write_reductions(Op op, const std::vector<int32_t>& steps) {
  if (steps.empty()) return;
  Text& text = *text_;
  const bool takes_max = op == Op::row_max;
  const char* neutral = takes_max ? "__uint_as_float(0xff800000)" : "-0.0F";
  const int64_t rows = extent_of(body_.steps[steps.front()]).rows;
  const std::string parts = fmt::format("parts{}", steps.front());
  text.line("float {}[{}];", parts, rows * std::ssize(steps));
  text.line("STOKER_EACH(n, {}) {}[n] = {};", rows * std::ssize(steps), parts, neutral);
  for (size_t number = 0; number < steps.size(); ++number) {
    const std::string part = fmt::format("{}[{} + r]", parts, number * rows);
    const std::string term = at(body_.steps[steps[number]].in[0]);
    text.line("{0}{1} = combined<{2}>({1}, {3});", loops({rows, layout_.packs, layout_.values}),
              part, takes_max,
              layout_.has_idle_lanes ? fmt::format("live[p] ? {} : {}", term, neutral) : term);
  }
  text.line("across_lanes<{}, {}, {}>({});", layout_.lanes, layout_.threads, takes_max, parts);
  for (size_t number = 0; number < steps.size(); ++number) {
    declare(steps[number]);
    text.line("STOKER_EACH(r, {}) {} = {}[{} + r];", rows, at(steps[number]), parts, number * rows);
  }
}

void PackWriter::write_rows() {
  const std::vector<int32_t> stages = body_.stages();
  for (int32_t stage = 0; stage <= std::ranges::max(stages); ++stage) {
    std::vector<int32_t> sums, maxima, others;
    for (int32_t number = 0; number < std::ssize(stages); ++number) {
      const Step& step = body_.steps[number];
      if (stages[number] != stage || !step.by_row || is_fetched(step)) continue;
      (step.op == Op::row_sum ? sums : step.op == Op::row_max ? maxima : others).push_back(number);
    }
    write_reductions(Op::row_sum, sums);
    write_reductions(Op::row_max, maxima);
    for (const int32_t number : others) write_step(number);

    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      const Sink& sink = body_.sinks[number];
      if (stages[sink.step] != stage) continue;
      if (sink.kind == Sink::Kind::cast) write_cast(number);
      if (sink.kind <= Sink::Kind::add) write_store(sink);
    }
  }
}

void PackWriter::write_store(const Sink& sink) {
  const Step& step = body_.steps[sink.step];
  const std::string type = name_in_source(sink.to.dtype), to = binding_->pointer(sink.to);
  const std::string each =
      fmt::format("STOKER_EACH(r, {}) STOKER_EACH(p, {})", layout_.rows, layout_.packs);
  const std::string row =
      sink.index ? binding_->pointer(sink.index, "const int32_t") + "[row[r]]" : "row[r]";
  if (sink.kind == Sink::Kind::store && moves_whole_packs(step.map, sink.to)) {
    text_->line(
        "{} if ({}) Pack<{}, {}>::of([&](int i) {{ return {}; }}).store({}, int64_t({}) * {} + "
        "column[p]);",
        each, counts(), type, layout_.values, at(sink.step), to, row, sink.to.pitch());
    return;
  }
  // Of each group of columns, the first stores.
  const int64_t group = step.map.group;
  const std::string place =
      sink.kind == Sink::Kind::store_transposed
          ? fmt::format("(column[p] + i) / {} * {} + row[r]", group,
                        binding_->number(sink.to.pitch()))
          : fmt::format("int64_t({}) * {} + (column[p] + i) / {}", row, sink.to.pitch(), group);
  const std::string old = sink.kind == Sink::Kind::add
                              ? fmt::format(" + Pack<{}, 1>::load({}, {})[0]", type, to, place)
                              : "";
  text_->line(
      "{} STOKER_EACH(i, {}) if ({} && (column[p] + i) % {} == 0) Pack<{}, 1>::of([&](int) {{ "
      "return {}{}; }}).store({}, {});",
      each, extent_of(step).values, counts(), group, type, at(sink.step), old, to, place);
}

void PackWriter::write_cast(size_t number) {
  const Sink& sink = body_.sinks[number];
  const Fp8Values& fp8 = sink.fp8;
  Text& text = *text_;
  text.open("STOKER_EACH(r, {}) STOKER_EACH(p, {})", layout_.rows, layout_.packs);
  text.line("const auto pack = Pack<{}, {}>::of([&](int i) {{ return {} * to_fp8_{}; }});",
            name_in_source((fp8.plain ? fp8.plain : fp8.transposed).dtype), layout_.values,
            at(sink.step), number);
  text.line("float largest = amax{};", number);
  text.line("STOKER_EACH(i, {}) largest = maximum(largest, fabsf({}));", layout_.values,
            at(sink.step));
  text.line("if ({}) amax{} = largest;", counts(), number);
  if (fp8.plain) {
    text.line("if ({}) pack.store({}, int64_t(row[r]) * {} + column[p]);", counts(),
              binding_->pointer(fp8.plain), fp8.plain.pitch());
  }
  if (fp8.transposed) text.line("strip{}.put(done + r, pack.words);", number);
  text.close();
}

void PackWriter::write_end(const std::string& lane) {
  for (size_t number = 0; number < body_.sinks.size(); ++number) {
    if (const Value scale = body_.sinks[number].fp8.scale) {
      text_->line("raise_amax({}, amax{}{});", binding_->pointer(scale, "Fp8Scale"), number,
                  lane.empty() ? "" : ", " + lane);
    }
  }
}

}  // namespace stoker::codegen
