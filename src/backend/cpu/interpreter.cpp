#include "backend/cpu/interpreter.h"

#include <bit>
#include <cstring>
#include <map>

#include "backend/cpu/formats.h"
#include "backend/cpu/kernels.h"

namespace stoker::cpu {
namespace {

constexpr int64_t kBlockElements = 2048;
constexpr int64_t kTaskElements = 16384;
constexpr int64_t kShareRows = Context::kRowsPerTask;

int64_t row_bytes(const Step& step) { return step.map.width() * (step.is_int ? 8 : 4); }

template <typename T>
void spread(const T* from, const ColumnMap& narrow, T* to, const ColumnMap& wide) {
  const int64_t repeats = narrow.width() == 1 ? wide.width() : narrow.group / wide.group;
  if (repeats == 1) {
    std::copy_n(from, narrow.width(), to);
  } else {
    for (int64_t i = 0; i < narrow.width(); ++i) std::fill_n(to + i * repeats, repeats, from[i]);
  }
  const int64_t period = narrow.width() * repeats;
  for (int64_t at = period; at < wide.width(); at += period) std::copy_n(to, period, to + at);
}

// Fills a row in the runs that its roll leaves whole: copy(from column, count, to column).
template <typename Copy>
void by_runs(const ColumnMap& map, const Copy& copy) {
  if (map.roll_group == 0) return copy(0, map.width(), 0);
  const int64_t rest = map.roll_group - map.roll_by;
  for (int64_t first = 0; first < map.width(); first += map.roll_group) {
    copy(first + map.roll_by, rest, first);
    copy(first, map.roll_by, first + rest);
  }
}

}  // namespace

Interpreter::Interpreter(Context& cpu, const Body& body)
    : body_(body),
      picks_(cpu.address<int32_t>(body.picks)),
      block_rows_(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(
          std::clamp<int64_t>(kBlockElements / std::max<int64_t>(body.cols, 1), 1, kShareRows))))) {
  std::vector<int32_t> of_step;
  for (Step step : body.steps) {
    for (int32_t& operand : step.in) {
      operand = of_step[operand];
      const bool stays_single =
          takes_single_values(step) && instructions_[operand].step.map.width() == 1;
      if (!ir::is_reduction(step.op) && step.op != ir::Op::copy && !stays_single)
        operand = laid_out(operand, step.map);
    }
    if (step.op == ir::Op::copy) {
      of_step.push_back(laid_out(step.in[0], step.map));
    } else {
      of_step.push_back(static_cast<int32_t>(instructions_.size()));
      instructions_.push_back({std::move(step)});
    }
  }

  for (const Source& source : body.sources) {
    // Sinks drain after the last step, so only a source that goes straight to one can be too late.
    const auto overwrites = [&](const Sink& sink) { return sink.to.buffer == source.value.buffer; };
    const auto passes_on = [&](const Sink& sink) {
      const Step& step = instructions_[of_step[sink.step]].step;
      return step.op == ir::Op::input && body.source_of(step) == source;
    };
    sources_.push_back({cpu.tensor(source.value), cpu.address<float>(source.scale),
                        cpu.address<int32_t>(source.index),
                        std::ranges::any_of(body.sinks, overwrites) &&
                            std::ranges::any_of(body.sinks, passes_on)});
  }
  const int64_t shares = ceil_div(body.rows, kShareRows);
  for (const Sink& sink : body.sinks) {
    const Matrix partial = sink.kind == Sink::Kind::total     ? cpu.scratch(shares, sink.to.cols)
                           : sink.kind == Sink::Kind::cast    ? cpu.scratch(shares, 1)
                           : sink.kind == Sink::Kind::scatter ? cpu.scratch(body.rows, body.cols)
                                                              : Matrix{};
    sinks_.push_back({of_step[sink.step], cpu.tensor(sink.to), cpu.tensors(sink.fp8),
                      cpu.address<int32_t>(sink.order), cpu.address<int32_t>(sink.keys),
                      cpu.address<int32_t>(sink.index), partial});
    const auto is_read = [&](const Source& source) {
      return source.value.buffer == sink.to.buffer;
    };
    const Step& step = instructions_[of_step[sink.step]].step;
    if (sink.kind == Sink::Kind::store && sink.to.dtype == DType::f32 && step.by_row &&
        !step.is_int && !body.picks && step.map.width() == sink.to.cols &&
        std::ranges::none_of(body.sources, is_read)) {
      const Tensor& to = sinks_.back().to;
      instructions_[of_step[sink.step]].place = {to.as<std::byte>(),
                                                 to.pitch() * size_of(DType::f32)};
    }
  }
  scratch_ = cpu.thread_scratch(1, assign_memory() / size_of(DType::f32));
}

int32_t Interpreter::laid_out(int32_t instruction, const ColumnMap& map) {
  const Step& step = instructions_[instruction].step;
  if (step.map.width() == map.width()) return instruction;
  const auto known = std::ranges::find_if(instructions_, [&](const Instruction& other) {
    return other.spreads && other.step.in[0] == instruction && other.step.map == map;
  });
  if (known != instructions_.end()) return static_cast<int32_t>(known - instructions_.begin());
  instructions_.push_back({{ir::Op::copy, {instruction}, map, step.by_row, step.is_int}, true});
  return static_cast<int32_t>(instructions_.size() - 1);
}

// An instruction's rows are reused once its last reader has run.
int64_t Interpreter::assign_memory() {
  std::vector<size_t> last_reader(instructions_.size());
  for (size_t index = 0; index < instructions_.size(); ++index) {
    for (const int32_t operand : instructions_[index].step.in) last_reader[operand] = index;
  }
  for (const BoundSink& sink : sinks_) last_reader[sink.instruction] = instructions_.size();

  int64_t end = 0;
  std::multimap<int64_t, int64_t> unused;  // offsets, by the size of a row
  for (size_t index = 0; index < instructions_.size(); ++index) {
    Instruction& instruction = instructions_[index];
    const Step& step = instruction.step;
    if (const auto spare = unused.find(row_bytes(step)); step.by_row && spare != unused.end()) {
      instruction.offset = unused.extract(spare).mapped();
    } else {
      instruction.offset = end;
      end += round_up(row_bytes(step) * (step.by_row ? block_rows_ : 1), 64);
    }
    for (const int32_t operand : step.in) {
      const Instruction& done = instructions_[operand];
      if (!done.step.by_row || last_reader[operand] != index) continue;
      unused.emplace(row_bytes(done.step), done.offset);
      last_reader[operand] = 0;
    }
  }
  return end;
}

void Interpreter::run(int64_t first, int64_t count, std::span<const Matrix> products) const {
  auto* memory = reinterpret_cast<std::byte*>(scratch_.mine().data);
  std::vector<Rows> done(instructions_.size());
  for (int64_t row = first; row < first + count; row += block_rows_) {
    const Span rows{row, std::min(block_rows_, first + count - row)};
    for (size_t index = 0; index < instructions_.size(); ++index) {
      const Instruction& instruction = instructions_[index];
      const bool by_row = instruction.step.by_row;
      if (!by_row && row > first) continue;
      const Rows& place = instruction.place;
      const Rows own = place.stride != 0 ? Rows{place.row<std::byte>(row), place.stride}
                                         : Rows{memory + instruction.offset,
                                                by_row ? row_bytes(instruction.step) : 0};
      done[index] = execute(instruction, done, own, by_row ? rows : Span{0, 1}, products);
    }
    for (size_t index = 0; index < sinks_.size(); ++index) {
      const BoundSink& bound = sinks_[index];
      vectorized([&] { drain(body_.sinks[index], bound, done[bound.instruction], rows); });
    }
  }
}

Rows Interpreter::execute(const Instruction& instruction, std::span<const Rows> done, Rows own,
                          Span rows, std::span<const Matrix> products) const {
  const Step& step = instruction.step;
  if (instruction.spreads) {
    const ColumnMap& narrow = instructions_[step.in[0]].step.map;
    const Rows from = done[step.in[0]];
    vectorized([&] {
      for (int64_t r = 0; r < rows.count; ++r) {
        if (step.is_int) {
          spread(from.row<int64_t>(r), narrow, own.row<int64_t>(r), step.map);
        } else {
          spread(from.row<float>(r), narrow, own.row<float>(r), step.map);
        }
      }
    });
    return own;
  }
  switch (step.op) {
    case ir::Op::constant:
    case ir::Op::setting:
      if (step.is_int) {
        *own.row<int64_t>(0) = step.integer;
      } else {
        *own.row<float>(0) = static_cast<float>(step.number);
      }
      return own;
    case ir::Op::position:
      for (int64_t r = 0; r < rows.count; ++r) {
        *own.row<int64_t>(r) = (body_.first_row + rows.first + r) % body_.length;
      }
      return own;
    case ir::Op::column:
      for (int64_t i = 0; i < step.map.width(); ++i) {
        own.row<int64_t>(0)[i] = step.map(i * step.map.group);
      }
      return own;
    case ir::Op::input:
      return load(step, own, rows);
    case ir::Op::matmul: {
      const Matrix product = products[step.integer];
      if (step.map.roll_group == 0) {
        return {reinterpret_cast<std::byte*>(product[rows.first]),
                product.stride * size_of(DType::f32)};
      }
      for (int64_t r = 0; r < rows.count; ++r) {
        by_runs(step.map, [&](int64_t from, int64_t count, int64_t to) {
          std::copy_n(product[rows.first + r] + from, count, own.row<float>(r) + to);
        });
      }
      return own;
    }
    default:
      break;
  }
  std::array<Rows, 3> in;
  for (size_t operand = 0; operand < step.in.size(); ++operand) {
    in[operand] = done[step.in[operand]];
    in[operand].is_single = instructions_[step.in[operand]].step.map.width() < step.map.width();
  }
  apply(step, instructions_[step.in.back()].step.is_int, in, own, rows.count, step.map.width());
  return own;
}

Rows Interpreter::load(const Step& step, Rows own, Span rows) const {
  const Source& source = body_.source_of(step);
  const BoundSource& bound = sources_[step.integer];
  const Tensor& value = bound.value;
  if (value.dtype == DType::f32 && !source.index && source.shift == 0 && !source.is_padded &&
      step.map.roll_group == 0 && !bound.is_overwritten) {
    const int64_t stride = value.pitch() * size_of(DType::f32);
    return {value.as<std::byte>() + rows.first * stride, step.by_row ? stride : 0};
  }

  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t row = rows.first + r;
    const int64_t from_row = source.index ? bound.index[row] : row - source.shift;
    const int64_t position = row % body_.length - source.shift;
    const bool exists = from_row >= 0 && position >= 0 && position < body_.length;
    if (!exists || source.is_padded) std::memset(own.row<std::byte>(r), 0, row_bytes(step));
    if (!exists) continue;
    by_runs(step.map, [&](int64_t from, int64_t count, int64_t to) {
      const int64_t first = std::max(from, source.first);
      count = std::min(from + count, source.first + value.cols) - first;
      if (count <= 0) return;
      to += first - from;
      const int64_t at = from_row * value.pitch() + first - source.first;
      if (value.dtype == DType::i32) {
        std::copy_n(value.as<int32_t>() + at, count, own.row<int64_t>(r) + to);
      } else if (value.dtype == DType::i64) {
        std::copy_n(value.as<int64_t>() + at, count, own.row<int64_t>(r) + to);
      } else {
        read_elements(value, at, count, source.scale ? *bound.scale : 1, own.row<float>(r) + to);
      }
    });
  }
  return own;
}

void Interpreter::drain(const Sink& sink, const BoundSink& bound, Rows values, Span rows) const {
  const int64_t width = instructions_[bound.instruction].step.map.width();
  const Tensor& to = bound.to;
  for (int64_t r = 0; r < rows.count; ++r) {
    int64_t row = rows.first + r;
    const float* from = values.row<float>(r);
    const auto share = [&] { return bound.partial[row / kShareRows]; };
    if ((sink.kind == Sink::Kind::total || sink.kind == Sink::Kind::cast) &&
        row % kShareRows == 0) {
      std::fill_n(share(), bound.partial.cols, 0.0F);
    }
    if (body_.picks && picks_[row] < 0) continue;
    if (sink.index) row = bound.index[row];
    switch (sink.kind) {
      case Sink::Kind::store:
        if (to.dtype == DType::i64) {
          std::copy_n(values.row<int64_t>(r), width, to.as<int64_t>() + row * to.pitch());
        } else if (to.dtype == DType::i32) {
          std::copy_n(values.row<int64_t>(r), width, to.as<int32_t>() + row * to.pitch());
        } else if (to.dtype != DType::f32 || from != to.as<float>() + row * to.pitch()) {
          write_elements(from, width, to, row * to.pitch());
        }
        break;
      case Sink::Kind::store_transposed:
        for (int64_t c = 0; c < width; ++c) to.as<float>()[c * to.pitch() + row] = from[c];
        break;
      case Sink::Kind::add:
        add(to.as<float>() + row * to.pitch(), from, width);
        break;
      case Sink::Kind::cast: {
        float* amax = share();
        *amax = larger_magnitude(*amax, cast_row(from, row, width, bound.fp8));
        break;
      }
      case Sink::Kind::total:
        if (to.cols == width) {
          add(share(), from, width);
        } else {
          *share() += sum(from, width);
        }
        break;
      case Sink::Kind::scatter:
        std::copy_n(from, width, bound.partial[row]);
        break;
    }
  }
}

void Interpreter::finish(const Context& cpu) const {
  constexpr int64_t kColumnsPerTask = 64;
  for (size_t index = 0; index < sinks_.size(); ++index) {
    const Sink::Kind kind = body_.sinks[index].kind;
    const BoundSink& bound = sinks_[index];
    const Matrix partial = bound.partial;
    cpu.for_each_range(partial.cols, kColumnsPerTask, [&](int64_t first, int64_t count) {
      if (kind == Sink::Kind::cast) {
        return raise_amax(*bound.fp8.scale, {partial.data, partial.data + partial.rows});
      }
      float* to = bound.to.as<float>() + first;
      if (kind == Sink::Kind::total) {
        for (int64_t r = 1; r < partial.rows; ++r)
          add(partial[0] + first, partial[r] + first, count);
        return add(to, partial[0] + first, count);
      }
      for (int64_t r = 0; r < partial.rows; ++r) {
        const int64_t at = bound.keys[r] * bound.to.pitch();
        float* part = partial[bound.order[r]] + first;
        if (!body_.sinks[index].overwrites) {
          add(to + at, part, count);
        } else if (r + 1 < partial.rows && bound.keys[r + 1] == bound.keys[r]) {
          add(partial[bound.order[r + 1]] + first, part, count);
        } else {
          write_elements(part, count, bound.to, at + first);
        }
      }
    });
  }
}

void Interpreter::run_all(const Context& cpu, std::span<const Matrix> products) const {
  const int64_t task_rows = round_up(ceil_div(kTaskElements, body_.cols), kShareRows);
  cpu.for_each_range(body_.rows, task_rows,
                     [&](int64_t first, int64_t count) { run(first, count, products); });
  finish(cpu);
}

void run(Context& cpu, const op::Rows& op) { Interpreter(cpu, op.body).run_all(cpu); }

}  // namespace stoker::cpu
