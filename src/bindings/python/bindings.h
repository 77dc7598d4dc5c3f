#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/progress.h"
#include "report/records.h"

// The module stoker._native. python/stoker/_native.pyi has its types, and stoker/api/ the
// interface that users see.
namespace stoker::python {

namespace nb = nanobind;

void add_calls(nb::module_& module);
void add_graph(nb::module_& module);
void add_updates(nb::module_& module);
void add_whole_model(nb::module_& module);
void add_data(nb::module_& module);
void add_model(nb::module_& module);
void add_training(nb::module_& module);

// Runs Python's signal handlers, and throws what they raise. It takes the GIL itself.
void check_signals();

// Runs `work` without the GIL, and lets Ctrl-C end it wherever it shows progress.
template <typename Work>
auto interruptibly(const Work& work) {
  const nb::gil_scoped_release release;
  const ProgressHook hook(check_signals);
  return work();
}

nb::dict to_dict(const Figures& figures);

}  // namespace stoker::python
