#pragma once

#include "compile/graph.h"
#include "model/parameters.h"

// A step reads few of the rows of a Role::table, so its gradient holds only those. Each lookup of
// each pass fills a segment of slots, and the segments are merged before the update.
namespace stoker {

struct SparseGradient {
  Parameter table;
  Value rows;    // i32 (slots, 1), in Region::io: each slot's row of the table, or -1
  Value values;  // (slots, the table's columns); those of a slot with no row mean nothing
  int64_t segment = 0;
};

// Points the pass's scatters into tables at their slots. `pass_number` is the i32 that says which
// of the step's `passes` is running. The slots go at the ends of Region::gradients and Region::io,
// whose sizes grow. Throws InputError if a table has a gradient that is no lookup's.
std::vector<SparseGradient> make_gradients_sparse(Graph& pass, const Parameters& parameters,
                                                  Value pass_number, int64_t passes,
                                                  int64_t& gradient_bytes, int64_t& io_bytes);

// After the last pass, leaves one slot for each row that was read.
void append_merge(Graph& graph, const SparseGradient& gradient);

// total += the merged gradient's squared norm
void append_squared_norm(Graph& graph, const SparseGradient& gradient, Value total);

}  // namespace stoker
