#pragma once

#include <functional>
#include <optional>

#include "codegen/code.h"

namespace stoker::codegen {

// How threads share a row. A unit is a group of columns that is reduced, or just a stretch of them.
// Lane l holds `packs` packs of one unit, and pack p starts at its column (p * lanes + l) * values.
struct PackLayout {
  int64_t unit = 1;
  int64_t values = 1;
  int64_t packs = 1;
  int64_t lanes = 1;
  int64_t threads = 32;  // in the block
  int64_t rows = 1;      // that a thread computes at once
  bool has_idle_lanes = false;

  int64_t span() const { return lanes * values; }
};

// Writes a body for such threads: each step is one small array in registers. The code around it
// declares `lane` and `unit_start`, and for the rows at hand the arrays `row` and `valid`.
class PackWriter {
 public:
  // What a load or a product is read by, if not from global memory, given `slot`, `p` and `round`.
  using Staged = std::function<std::string(const Step&)>;

  PackWriter(const Body& body, const PackLayout& layout, Binding& binding, Text& text,
             Staged staged = {});

  // The thread's columns, whatever is the same for all rows, and room for `slots` rows of loads.
  void write_start(int64_t slots);
  // Starts the loads of the row `at` into `slot`.
  void write_fetch();
  // Turns the loads of slot `slot` into row r's values.
  void write_unpack(const std::string& slot);
  // The other steps, and the stores and casts among the sinks.
  void write_rows();
  // `lane`, if given, names the thread's place in its warp.
  void write_end(const std::string& lane = "");

  // Element (r, p, i) of a step.
  std::string at(int32_t step) const;
  // Whether that element is a real one.
  std::string counts() const;
  bool moves_whole_packs(const ColumnMap& map, Value value, int64_t first = 0) const;

 private:
  struct Extent {
    int64_t rows, packs, values;
  };

  Extent extent_of(const Step& step) const;
  static std::string loops(const Extent& extent);
  bool rolls_packs(const ColumnMap& map) const;
  std::string rolled_pack(const ColumnMap& map) const;
  std::optional<int32_t> unrolled_twin(const Step& step) const;
  std::string column_for(const ColumnMap& map, const std::string& element) const;
  std::string read(const Step& step, const std::string& row) const;
  bool is_vector_load(const Step& step) const;
  bool is_fetched(const Step& step) const;
  std::string scaled(const Step& step, const std::string& value) const;
  void declare(int32_t step);
  void write_step(int32_t step);
  void write_reductions(ir::Op op, const std::vector<int32_t>& steps);
  void write_store(const Sink& sink);
  void write_cast(size_t number);

  const Body& body_;
  PackLayout layout_;
  Binding* binding_;
  Text* text_;
  Staged staged_;
};

}  // namespace stoker::codegen
