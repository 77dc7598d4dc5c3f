#include <cmath>

#include "bindings/python/bindings.h"
#include "core/error.h"
#include "core/spelling.h"
#include "data/prepare/request.h"

namespace stoker::python {
namespace {

using Text = std::optional<std::string>;

// Paths arrive as bytes, since a file's name need not be valid UTF-8.
std::string path_of(const nb::bytes& path) { return {path.c_str(), path.size()}; }

std::optional<int64_t> count_of(const char* name, const Text& typed, double kilo) {
  if (!typed) return std::nullopt;
  const std::optional<double> number = parse_number(*typed, kilo);
  if (!number || *number != std::round(*number) || std::abs(*number) > 1e18) {
    fail_input("{} needs a whole number, not {}", name, *typed);
  }
  return std::llround(*number);
}

nb::dict run_prepare(const std::vector<nb::bytes>& inputs, const std::vector<nb::bytes>& val,
                     const nb::bytes& out, const std::optional<nb::bytes>& tokenizer,
                     const Text& vocab, const Text& column, const Text& separator,
                     const std::string& format, const Text& shards, const std::string& recipe) {
  PrepareRequest request{.options = {.out = path_of(out),
                                     .read = {.column = column},
                                     .vocab = count_of("vocab", vocab, 1024)},
                         .separator = separator,
                         .format = format,
                         .recipe = recipe,
                         .shards = count_of("shards", shards, 1000)};
  for (const nb::bytes& path : inputs) request.options.inputs.push_back(path_of(path));
  for (const nb::bytes& path : val) request.options.val_inputs.push_back(path_of(path));
  if (tokenizer) request.tokenizer = path_of(*tokenizer);
  const PrepareSummary summary = interruptibly([&] { return prepare_as_requested(request); });
  nb::dict counts;
  for (const auto& [name, count] : summary.counts()) counts[name] = count;
  return counts;
}

}  // namespace

void add_data(nb::module_& module) {
  module.def("prepare", run_prepare, nb::arg("inputs"), nb::arg("val"), nb::arg("out"),
             nb::arg("tokenizer").none(), nb::arg("vocab").none(), nb::arg("column").none(),
             nb::arg("separator").none(), nb::arg("format"), nb::arg("shards").none(),
             nb::arg("recipe"));
}

}  // namespace stoker::python
