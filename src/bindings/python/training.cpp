#include <memory>
#include <thread>

#include "bindings/python/bindings.h"
#include "core/error.h"
#include "report/console.h"
#include "train/job.h"
#include "train/module_file.h"

namespace stoker::python {
namespace {

using Words = std::vector<std::string>;

// The engine's weights, which only the training thread may read, and only while it waits in one
// callback.
class LentWeights {
 public:
  LentWeights(Trainer& trainer, const std::optional<Tokenizer>& tokenizer)
      : engine_(std::make_shared<Engine*>(&trainer.engine())),
        model_{.source = "the model in training",
               .config = trainer.config().model,
               .tokenizer = tokenizer,
               .prompts_need_bos = !tokenizer || tokenizer->prompts_need_bos()} {
    for (const Parameter& parameter : trainer.engine().plan().weights.parameters.list()) {
      const auto read = [engine = engine_, value = parameter.in(Region::master),
                         thread = std::this_thread::get_id()] {
        if (std::this_thread::get_id() != thread || *engine == nullptr) {
          fail_input("a callback's model can be read only inside that call; copy what you need");
        }
        return (*engine)->read(value);
      };
      model_.tensors[parameter.name] = {parameter.shape, read};
    }
  }
  LentWeights(const LentWeights&) = delete;
  LentWeights& operator=(const LentWeights&) = delete;
  ~LentWeights() { *engine_ = nullptr; }

  StoredModel take_model() { return std::move(model_); }

 private:
  std::shared_ptr<Engine*> engine_;
  StoredModel model_;
};

// Holds back the first Python exception, until the run has saved and stopped.
class Callbacks : public Observer {
 public:
  Callbacks(nb::handle on_step, nb::handle on_validation, std::optional<Tokenizer> tokenizer)
      : on_step_(on_step), on_validation_(on_validation), tokenizer_(std::move(tokenizer)) {}

  void on_step(Trainer& trainer, const StepRecord& record) override {
    call(on_step_, trainer, figures_of(record));
  }
  void on_evaluation(Trainer& trainer, const EvaluationRecord& record) override {
    call(on_validation_, trainer, figures_of(record));
  }

  bool interrupted() {
    attempt(check_signals);
    return raised_ != nullptr;
  }

  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  void attempt(const std::function<void()>& work) {
    try {
      if (!raised_) work();
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
    }
  }

  void call(nb::handle callback, Trainer& trainer, const Figures& figures) {
    if (callback.is_none()) return;
    trainer.off_the_clock([&] {
      LentWeights weights(trainer, tokenizer_);
      const nb::gil_scoped_acquire gil;
      attempt([&] { callback(to_dict(figures), weights.take_model()); });
    });
  }

  nb::handle on_step_, on_validation_;
  std::optional<Tokenizer> tokenizer_;
  std::exception_ptr raised_;
};

RunInputs open(const Words& settings, const std::string& data, const std::string& init,
               const std::string& out = "", const StartOptions& start = {}) {
  return interruptibly(
      [&] { return open_inputs(Settings::from_arguments(settings), data, init, out, start); });
}

// True when the run had finished before this call.
bool train(const Words& settings, const std::string& data, const std::string& out,
           const std::string& init, const std::string& hellaswag, const std::string& core,
           nb::handle on_step, nb::handle on_validation, bool progress, const std::string& from,
           bool keep_recipe, bool force, nb::handle capture) {
  if (data.empty() || out.empty()) fail_input("data and out need a path");
  const Clock clock = [start = seconds_since_launch()] { return seconds_since_launch() - start; };
  const StartOptions options{inherit_by(init, from, keep_recipe), force};
  TrainJob job{.inputs = open(settings, data, from.empty() ? init : from, out, options),
               .folder = out,
               .clock = clock};
  if (!capture.is_none()) {
    use_captured(nb::cast<StoredModel>(capture(to_toml(job.inputs.config))), job.inputs.config);
  }
  if (!hellaswag.empty()) job.read_questions(hellaswag);
  if (!core.empty()) job.read_core(core);
  Console console;
  Callbacks callbacks(on_step, on_validation, job.inputs.data.tokenizer);
  if (progress) job.observers.push_back(&console);
  job.observers.push_back(&callbacks);
  job.interrupted = [&] { return callbacks.interrupted(); };
  bool earlier = false;
  {
    const nb::gil_scoped_release release;
    earlier = run_job(job).earlier;
  }
  callbacks.rethrow();
  return earlier;
}

}  // namespace

void add_training(nb::module_& module) {
  module.def("check_settings", [](const Words& settings) { Settings::from_arguments(settings); });
  module.def("resolve",
             [](const Words& settings, const std::string& data, const std::string& init) {
               return to_toml(open(settings, data, init).config);
             });
  module.def("train", train, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
}

}  // namespace stoker::python
