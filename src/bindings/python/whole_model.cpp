#include "compile/call/whole_model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include "bindings/python/bindings.h"
#include "bindings/python/graph.h"
#include "config/settings.h"
#include "formats/stored_model.h"

namespace stoker::python {
namespace {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Group = std::tuple<std::string, std::vector<std::string>, std::map<std::string, double>>;

StoredModel captured_model(const Draft& draft, const std::vector<DraftExpr>& losses, int64_t tokens,
                           const std::string& config_toml,
                           const std::map<std::string, std::string>& settings,
                           const std::vector<Group>& groups,
                           const std::map<std::string, Floats>& weights) {
  StoredModel stored{.source = "the module"};
  ModelConfig config = config_from_toml(config_toml, stored.source).model;
  auto model = std::make_shared<CapturedModel>(
      CapturedModel{.settings = settings, .vocab = config.vocab, .context = config.context});
  for (const auto& [optimizer, parameters, numbers] : groups) {
    model->groups.push_back({optimizer, parameters, numbers});
  }
  capture_whole(outline_with(draft, losses), draft.seeds, tokens, *model);
  const Parameters parameters = model->parameters();
  for (const Parameter& parameter : parameters.list()) {
    stored.tensors[parameter.name] = {parameter.shape, [values = weights.at(parameter.name)] {
                                        return std::vector(values.data(),
                                                           values.data() + values.size());
                                      }};
  }
  config.captured = model;
  config.definition = captured_definition;
  stored.config = config;
  return stored;
}

}  // namespace

void add_whole_model(nb::module_& module) { module.def("captured_model", captured_model); }

}  // namespace stoker::python
