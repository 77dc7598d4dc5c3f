#include "backend/gpu_tools.h"
#include "backend/machine.h"
#include "core/error.h"
#include "kernels/build_info.h"
#include "kernels/gemm_problem.h"
#include "kernels/timing.h"
#include "kernels/vendor/cublas.h"

namespace stoker {
namespace {

using kernels::GemmCase;

// What decides a preset's matmuls.
struct Workload {
  const char* name;
  int64_t tokens, width, hidden, vocab;
  HeadLayout heads;
  ActivationKind activation;
  bool bias = false;
  bool rotary = false;
  bool gainless_norms = false;  // they, and QK-norm, are fused
  float logit_cap = 0;
};

constexpr int64_t kHeadRows = 16384;
constexpr Workload kWorkloads[] = {
    {"autoresearch",
     262144,
     512,
     2048,
     8192,
     {4, 4, 128, 2048},
     ActivationKind::relu_squared,
     false,
     true,
     true,
     15},
    {"gpt2", 65536, 768, 3072, 50304, {12, 12, 64, 1024}, ActivationKind::gelu, true},
    {"llama", 32768, 1536, 4096, 65536, {12, 6, 128, 2048}, ActivationKind::swiglu, false, true}};

const Workload& workload_named(const std::string& name) {
  std::string names;
  for (const Workload& workload : kWorkloads) {
    if (name == workload.name) return workload;
    names += (names.empty() ? "" : ", ") + std::string(workload.name);
  }
  fail_input("--model: '{}' is not known. Use one of: {}", name, names);
}

// A linear layer's forward matmul and its two gradients.
struct Linear {
  const char* name;
  GemmCase forward, d_input, d_weight;

  Linear(const char* name, int64_t tokens, int64_t inputs, int64_t outputs, bool fp8) : name(name) {
    using enum MatmulLayout;
    const DType gradient = fp8 ? DType::e5m2 : DType::bf16;
    const MatmulLayout by_tokens = !fp8 ? tn : outputs > inputs ? tt : nn;
    forward = {{tokens, outputs, inputs}, nt, fp8 ? DType::e4m3 : DType::bf16};
    d_input = {{tokens, inputs, outputs}, fp8 ? nt : nn, gradient};
    d_weight = {{outputs, inputs, tokens}, by_tokens, gradient, DType::f32};
    d_weight.accumulate = true;
  }
};

std::vector<Linear> linears_of(const Workload& w, bool fp8) {
  const int64_t up_width = w.activation == ActivationKind::swiglu ? 2 * w.hidden : w.hidden;
  Linear qkv("qkv", w.tokens, w.width, w.heads.packed_width(), fp8);
  Linear out("out", w.tokens, w.heads.query_width(), w.width, fp8);
  Linear up("up", w.tokens, w.width, up_width, fp8);
  Linear down("down", w.tokens, w.hidden, w.width, fp8);
  for (Linear* linear : {&qkv, &out, &up, &down}) linear->forward.bias = w.bias;
  if (w.rotary) qkv.forward.heads = w.heads;
  out.forward.residual = down.forward.residual = true;
  up.forward.activation = down.d_input.activation = w.activation;
  down.d_input.derivative = true;
  out.d_input.column_sums = down.d_input.column_sums = w.bias;
  out.d_input.dotted_head_size = w.heads.head_size;
  up.forward.out = up.forward.type;
  down.d_input.out = down.d_input.type;
  if (w.gainless_norms) {
    qkv.forward.head_norm = true;
    down.forward.mix = qkv.d_input.mix = true;
    up.d_input.derivative = qkv.d_input.derivative = true;
    for (GemmCase* spec : {&out.forward, &down.forward, &up.d_input, &qkv.d_input}) {
      spec->norm = true;
      spec->out = spec->type;
    }
  }
  Linear head("head", kHeadRows, w.width, w.vocab, fp8);
  head.forward.odds_vocab = fp8 ? 0 : w.vocab;
  head.forward.odds_cap = w.logit_cap;
  head.d_input.has_tiny_terms = true;
  return {qkv, out, up, down, head};
}

double time_ours(const GemmCase& spec, double seconds) {
  if constexpr (kernels::kHasHopperKernels) {
    const kernels::GemmProblem problem(spec);
    if (!kernels::hopper_gemm_supports(problem.gemm())) return 0;
    return kernels::sustained_milliseconds([&] { kernels::hopper_gemm(problem.gemm(), nullptr); },
                                           seconds);
  }
  return 0;
}

double time_cublas(kernels::Cublas& cublas, const GemmCase& spec, double seconds) {
  const kernels::GemmProblem problem({.shape = spec.shape,
                                      .layout = is_fp8(spec.type) ? MatmulLayout::nt : spec.layout,
                                      .type = spec.type,
                                      .out = spec.accumulate ? DType::f32 : DType::bf16,
                                      .accumulate = spec.accumulate,
                                      .has_tiny_terms = spec.has_tiny_terms});
  return kernels::sustained_milliseconds([&] { cublas.gemm(problem.gemm(), nullptr); }, seconds);
}

}  // namespace

void bench_gemm(const GemmBenchOptions& options,
                const std::function<void(const GemmBenchRow&)>& report) {
  const Workload& workload = workload_named(options.model);
  const int64_t architecture = inspect_gpus().cards.at(options.gpu).architecture;
  kernels::check(cudaSetDevice(static_cast<int>(options.gpu)), "selecting the GPU");
  kernels::Cublas cublas;
  for (const bool fp8 : {false, true}) {
    if (fp8 && architecture < 89) continue;
    const auto time = [&](const std::string& name, const GemmCase& spec) {
      report({name, fp8 ? "fp8" : "bf16", spec.epilogue(), spec.shape.m, spec.shape.n, spec.shape.k,
              architecture == 90 ? time_ours(spec, options.seconds) : 0,
              time_cublas(cublas, spec, options.seconds)});
    };
    for (const Linear& linear : linears_of(workload, fp8)) {
      time(linear.name, linear.forward);
      time(linear.name + std::string(".d_input"), linear.d_input);
      time(linear.name + std::string(".d_weight"), linear.d_weight);
    }
  }
}

}  // namespace stoker
