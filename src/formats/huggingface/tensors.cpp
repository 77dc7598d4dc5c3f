#include "formats/huggingface/tensors.h"

#include <fmt/core.h>

#include "model/weights.h"

namespace stoker::huggingface {
namespace {

// Names torch modules in terms of our parameters, and leaves out those that the model lacks.
class Modules {
 public:
  explicit Modules(const ModelConfig& model) : parameters_(parameters_of(model)) {}

  void enter(std::string their_prefix, std::string our_prefix) {
    their_prefix_ = std::move(their_prefix);
    our_prefix_ = std::move(our_prefix);
  }

  void linear(const std::string& theirs, const std::vector<std::string>& ours,
              bool transposed = false) {
    add(theirs + ".weight", ours, "", transposed);
    add(theirs + ".bias", ours, ".bias", false);
  }

  void norm(const std::string& theirs, const std::string& ours) {
    add(theirs + ".weight", {ours}, ".gain", false);
    add(theirs + ".bias", {ours}, ".bias", false);
  }

  std::vector<ForeignTensor> with_head() {
    enter("", "");
    add(kHeadName, {"head"}, "", false);
    return tensors_;
  }

 private:
  void add(const std::string& theirs, const std::vector<std::string>& ours, const char* suffix,
           bool transposed) {
    ForeignTensor tensor{their_prefix_ + theirs, {}, transposed};
    for (const std::string& name : ours) {
      const auto found = parameters_.find(our_prefix_ + name + suffix);
      if (found == parameters_.end()) return;
      tensor.parts.push_back(found->second);
    }
    tensors_.push_back(std::move(tensor));
  }

  std::map<std::string, Parameter> parameters_;
  std::string their_prefix_, our_prefix_;
  std::vector<ForeignTensor> tensors_;
};

std::vector<ForeignTensor> gpt2_tensors(const ModelConfig& model) {
  constexpr bool kInputsFirst = true;  // transformers' Conv1D
  Modules modules(model);
  modules.enter("transformer.", "");
  modules.linear("wte", {"embed"});
  modules.linear("wpe", {"positions"});
  modules.norm("ln_f", "final_norm");
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    modules.enter(fmt::format("transformer.h.{}.", layer), fmt::format("layers.{}.", layer));
    modules.norm("ln_1", "attention_norm");
    modules.linear("attn.c_attn", {"q", "k", "v"}, kInputsFirst);
    modules.linear("attn.c_proj", {"out"}, kInputsFirst);
    modules.norm("ln_2", "mlp_norm");
    modules.linear("mlp.c_fc", {"up"}, kInputsFirst);
    modules.linear("mlp.c_proj", {"down"}, kInputsFirst);
  }
  return modules.with_head();
}

std::vector<ForeignTensor> llama_tensors(Layout layout, const ModelConfig& model) {
  Modules modules(model);
  modules.enter("model.", "");
  modules.linear("embed_tokens", {"embed"});
  modules.norm("norm", "final_norm");
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    modules.enter(fmt::format("model.layers.{}.", layer), fmt::format("layers.{}.", layer));
    modules.norm("input_layernorm", "attention_norm");
    for (const std::string name : {"q", "k", "v"}) {
      modules.linear("self_attn." + name + "_proj", {name});
    }
    modules.linear("self_attn.o_proj", {"out"});
    modules.norm("self_attn.q_norm", "q_norm");
    modules.norm("self_attn.k_norm", "k_norm");
    if (layout == Layout::gemma) {
      modules.norm("post_attention_layernorm", "attention_branch_norm");
      modules.norm("pre_feedforward_layernorm", "mlp_norm");
      modules.norm("post_feedforward_layernorm", "mlp_branch_norm");
    } else {
      modules.norm("post_attention_layernorm", "mlp_norm");
    }
    for (const std::string name : {"gate", "up", "down"}) {
      modules.linear("mlp." + name + "_proj", {name});
    }
  }
  return modules.with_head();
}

// Our names, with each matrix as the weight of a module.
std::vector<ForeignTensor> own_tensors(const ModelConfig& model) {
  const Weights weights = declare_weights(model, DType::f32);
  std::vector<ForeignTensor> tensors;
  for (const Parameter& parameter : weights.parameters.list()) {
    tensors.push_back(
        {parameter.name + (parameter.shape.size() == 2 ? ".weight" : ""), {parameter}});
  }
  return tensors;
}

}  // namespace

std::vector<ForeignTensor> tensors_of(Layout layout, const ModelConfig& model) {
  if (layout == Layout::stoker) return own_tensors(model);
  return layout == Layout::gpt2 ? gpt2_tensors(model) : llama_tensors(layout, model);
}

}  // namespace stoker::huggingface
