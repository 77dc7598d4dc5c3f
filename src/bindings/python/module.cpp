#include <cmath>

#include "bindings/python/bindings.h"
#include "core/error.h"
#include "core/printable.h"
#include "core/process.h"
#include "core/python.h"

namespace stoker::python {
namespace {

void raise_as(const char* class_name, const std::exception& error) {
  PyErr_SetString(nb::module_::import_("stoker.errors").attr(class_name).ptr(),
                  printable(error.what()).c_str());
}

void translate(const std::exception_ptr& failure, void* /*unused*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const InputError& error) {
    raise_as("InputError", error);
  } catch (const RunError& error) {
    raise_as("RunError", error);
  }
}

}  // namespace

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::dict to_dict(const Figures& figures) {
  nb::dict dict;
  for (const Figure& figure : figures) {
    dict[figure.name.c_str()] =
        figure.decimals == 0 ? nb::cast(std::llround(figure.value)) : nb::cast(figure.value);
  }
  return dict;
}

}  // namespace stoker::python

NB_MODULE(_native, module) {
  stoker::fill_standard_streams();
  nanobind::set_leak_warnings(false);  // a traceback may hold a model until the interpreter ends
  nanobind::register_exception_translator(stoker::python::translate);
  module.def("use_python", [](std::string interpreter, std::string binary) {
    stoker::python_setup() = {std::move(interpreter), std::move(binary)};
  });
  stoker::python::add_graph(module);
  stoker::python::add_calls(module);
  stoker::python::add_updates(module);
  stoker::python::add_data(module);
  stoker::python::add_model(module);
  stoker::python::add_training(module);
  stoker::python::add_whole_model(module);
}
