#include <nanobind/ndarray.h>

#include <mutex>

#include "bindings/python/bindings.h"
#include "core/error.h"
#include "core/text.h"
#include "formats/export.h"
#include "infer/sampler.h"
#include "infer/scoring.h"

namespace stoker::python {
namespace {

using Words = std::vector<std::string>;
using Tokens = std::vector<int32_t>;

const Tokenizer& tokenizer_of(const StoredModel& model) {
  if (!model.tokenizer)
    fail_input("{} has no tokenizer; put a tokenizer.json beside it", model.source);
  return *model.tokenizer;
}

Words names_of(const StoredModel& model) {
  Words names;
  for (const auto& [name, tensor] : model.tensors) names.push_back(name);
  return names;
}

nb::ndarray<nb::numpy, float> read_tensor(const StoredModel& model, const std::string& name) {
  const StoredModel::Entry& entry = model.tensors.at(name);
  auto* values = new std::vector<float>(entry.read());
  const nb::capsule owner(
      values, [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  const std::vector<size_t> shape(entry.shape.begin(), entry.shape.end());
  return {values->data(), shape.size(), shape.data(), owner};
}

class TextSampler {
 public:
  explicit TextSampler(const StoredModel& model)
      : tokenizer_(tokenizer_of(model)),
        bos_(model.prompts_need_bos),
        sampler_(model.shape(), [&](const Parameter& parameter) { return model.read(parameter); }) {
  }

  std::string continue_text(const std::string& prompt, SampleOptions options) {
    options.bos = bos_;
    return interruptibly([&] {
      const std::scoped_lock lock(mutex_);
      return sampler_.continue_text(tokenizer_, prompt, options, [](auto) { check_signals(); })
          .text;
    });
  }

  std::string answer(const Words& roles, const Words& contents, const SampleOptions& options) {
    std::vector<Message> messages;
    for (size_t i = 0; i < roles.size(); ++i) messages.push_back({roles[i], contents.at(i)});
    return interruptibly([&] {
      const std::scoped_lock lock(mutex_);
      return sampler_.answer(tokenizer_, messages, options, [](auto) { check_signals(); }).text;
    });
  }

 private:
  Tokenizer tokenizer_;
  bool bos_;
  Sampler sampler_;
  std::mutex mutex_;
};

}  // namespace

void add_model(nb::module_& module) {
  nb::class_<StoredModel>(module, "StoredModel")
      .def("config", [](const StoredModel& model) { return to_toml(model.shape()); })
      .def("names", names_of)
      .def("read", read_tensor)
      .def("encode",
           [](const StoredModel& model, const std::string& text, bool special_tokens) {
             return tokenizer_of(model).encode(text, {.special_tokens = special_tokens});
           })
      .def("decode",
           [](const StoredModel& model, const Tokens& tokens) {
             const int64_t vocab =
                 std::max<int64_t>(model.shape().vocab, tokenizer_of(model).vocab_size());
             for (const int32_t id : tokens) {
               if (id < 0 || id >= vocab)
                 fail_input("token {} is outside the vocabulary of {}", id, vocab);
             }
             return repair_utf8(tokenizer_of(model).decode(tokens));
           })
      .def(
          "export",
          [](const StoredModel& model, const std::string& to, const std::string& out,
             const std::optional<std::string>& dtype, bool no_bos) {
            return interruptibly([&] { return export_model(model, to, out, dtype, no_bos); });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("score",
           [](const StoredModel& model, const std::string& path, const Words& settings,
              const std::string& data, const std::string& hellaswag, const std::string& core) {
             return to_dict(interruptibly([&] {
               return score(model, scoring_settings(path, settings), data, hellaswag, core);
             }));
           })
      .def("token_losses",
           [](const StoredModel& model, const Words& settings, const Tokens& tokens) {
             return interruptibly(
                 [&] { return token_losses(model, Settings::from_arguments(settings), tokens); });
           });
  nb::class_<SampleOptions>(module, "SampleOptions")
      .def("__init__",
           [](SampleOptions* options, int64_t tokens, double temperature, int64_t top_k,
              double top_p, int64_t seed, bool stop, bool ignore_end, bool special_tokens) {
             new (options) SampleOptions{tokens, temperature, top_k,      top_p,         seed,
                                         true,   stop,        ignore_end, special_tokens};
           });
  nb::class_<TextSampler>(module, "Sampler")
      .def(nb::init<const StoredModel&>())
      .def("continue_text", &TextSampler::continue_text)
      .def("answer", &TextSampler::answer);
  module.def("load_model", [](const std::string& path) {
    return interruptibly([&] { return load_model(path); });
  });
}

}  // namespace stoker::python
