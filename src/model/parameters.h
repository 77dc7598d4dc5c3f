#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/value.h"

namespace stoker {

// What a parameter is for, which decides its optimizer and rate.
enum class Role : uint8_t {
  embedding,
  head,
  matrix,
  vector,
  residual_scale,
  embed_scale,
  table,  // an embedding of which a step updates only the rows that it reads
};

struct Init {
  enum class Kind : uint8_t { constant, normal, uniform, ramp };
  Kind kind = Kind::constant;
  double amount = 0;  // the constant, the standard deviation, the bound or the ramp's rise
  double offset = 0;  // added to every value
};

// A tensor as files and optimizers know it: unpadded, and apart from those it is packed with.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;  // (outputs, inputs), or one length
  Role role = Role::matrix;
  Init init;
  int64_t offset = 0;  // in elements, the same in each parameter region

  int64_t rows() const { return shape.front(); }
  int64_t cols() const { return shape.size() > 1 ? shape.back() : 1; }
  int64_t size() const { return rows() * cols(); }
  Value in(Region region, DType dtype = DType::f32) const {
    return in_region(region, dtype, offset, rows(), cols());
  }
};

// All of a model's parameters, laid out in one flat array.
class Parameters {
 public:
  static constexpr int64_t kAlignment = 128;  // elements

  // Packs the parts one below another, followed by zero rows up to `padded_rows`. Returns the
  // whole, in Region::master.
  Value add(std::vector<Parameter> parts, int64_t padded_rows = 0);

  const std::vector<Parameter>& list() const { return list_; }
  int64_t padded_size() const { return padded_size_; }
  int64_t count() const;

  // Moves the tables behind the rest. Gives each parameter's new offset, by its old one.
  std::map<int64_t, int64_t> put_tables_last();
  // After that: those with a gradient for each element, where they end, and the tables.
  std::span<const Parameter> dense() const;
  int64_t dense_size() const { return tables().empty() ? padded_size_ : tables().front().offset; }
  std::span<const Parameter> tables() const { return std::span(list_).subspan(dense().size()); }

  // Where the next parameter starts.
  int64_t padded_end(const Parameter& parameter) const;

 private:
  std::vector<Parameter> list_;
  int64_t padded_size_ = 0;
};

// Starting values, which depend only on the seed and the parameter's name.
void initialize(const Parameter& parameter, uint64_t seed, std::span<float> values);

}  // namespace stoker
