#include <algorithm>

#include "bindings/python/bindings.h"
#include "bindings/python/graph.h"
#include "bindings/python/lent_device.h"
#include "runtime/tensor_update.h"

namespace stoker::python {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// The weights that an update is for.
struct Batch {
  std::string device;
  int64_t rows = 0, cols = 0;
  std::string dtype;
  size_t count = 0;
};

// A rate of 1 is compiled in, so that the schedule's share is the rate.
struct LentUpdate {
  std::string device;
  std::shared_ptr<TensorUpdate> update;

  LentUpdate(const Batch& batch, const ParameterGroup& group) : device(batch.device) {
    LentDevice lent(device, 0);
    const Value weight{.dtype = dtype_named(batch.dtype), .rows = batch.rows, .cols = batch.cols};
    update = std::make_shared<TensorUpdate>(*lent, lent.any_kernels(), group, weight, batch.count);
  }

  void run(const std::vector<uintptr_t>& numbers, uintptr_t scratch, uintptr_t stream, float rate,
           float step, float momentum, float decay) const {
    std::vector<std::byte*> addresses(numbers.size());
    std::ranges::transform(numbers, addresses.begin(), as_address);
    const LentDevice lent(device, stream);
    update->run(addresses, as_address(scratch),
                {.schedule = rate, .step = step, .muon_momentum = momentum, .muon_decay = decay});
  }
};

}  // namespace

void add_updates(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<std::string, int64_t, int64_t, std::string, size_t>());
  nb::class_<LentUpdate>(module, "Update")
      .def("scratch_bytes", [](const LentUpdate& one) { return one.update->scratch_bytes(); })
      .def("run", &LentUpdate::run, nb::arg("addresses"), nb::arg("scratch"), nb::arg("stream"),
           nb::arg("rate"), nb::arg("step") = 1, nb::arg("momentum") = 0, nb::arg("decay") = 0,
           WithoutGil());
  module.def(
      "adamw_update",
      [](const Batch& batch, double beta1, double beta2, double epsilon, double decay) {
        return LentUpdate(batch, {.rule = adamw(1, beta1, beta2, epsilon, decay)});
      },
      WithoutGil());
  module.def(
      "muon_update",
      [](const Batch& batch, float beta2, int32_t iterations) {
        return LentUpdate(batch, {.muon = MuonRule{1, beta2, iterations}});
      },
      WithoutGil());
}

}  // namespace stoker::python
