#pragma once

#include <map>
#include <memory>
#include <optional>

#include "compile/call/outline.h"

namespace stoker::python {

// An outline while Python builds it.
struct Draft {
  Outline outline;
  std::optional<int64_t> seeds;  // the number of the input that random numbers follow from
  std::map<std::string, int64_t> matmuls;  // how many use each weight's name
};

// Keeps its graph alive.
struct DraftExpr {
  std::shared_ptr<Draft> draft;
  ir::Id id = -1;
};

// The draft with these results. Throws InputError if one is of another graph.
Outline outline_with(const Draft& draft, const std::vector<DraftExpr>& results);

DType dtype_named(const std::string& name);

}  // namespace stoker::python
