#include "backend/cuda/matmul.h"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "backend/cuda/stream_timer.h"
#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/version.h"
#include "graph/cost.h"
#include "kernels/build_info.h"
#include "kernels/vendor/cublas.h"

namespace stoker::cuda {
namespace {

constexpr int kHopper = -1;  // other choices number cuBLASLt's algorithms
constexpr int kTimingRounds = 3;
constexpr double kLeastFlopsWorthTiming = 1e10;
constexpr int64_t kLargestCacheBytes = int64_t{16} << 20;

// `at` turns a Value into a Tensor.
template <typename At>
kernels::Gemm gemm_of(const op::Matmul& op, const At& at) {
  const auto scale = [&](Value value) { return static_cast<Fp8Scale*>(at(value).data); };
  return {.layout = op.layout,
          .a = at(op.a),
          .b = at(op.b),
          .a_scale = scale(op.a_scale),
          .b_scale = scale(op.b_scale),
          .has_tiny_terms = op.has_tiny_terms,
          .bias = at(op.bias),
          .activation = op.activation,
          .preactivation = at(op.preactivation),
          .saved = at(op.saved),
          .saved_scale = scale(op.saved_scale),
          .rotary_table = at(op.rotation.table),
          .heads = op.rotation.heads,
          .head_rstd = at(op.rotation.rstd),
          .head_norm_epsilon = op.rotation.epsilon,
          .value_embedding = {at(op.value_embedding.tokens), at(op.value_embedding.table),
                              at(op.value_embedding.gate)},
          .residual = at(op.residual),
          .odds = {at(op.odds.target_scores), at(op.odds.sums), op.odds.vocab, op.odds.cap},
          .out = at(op.out),
          .accumulate = op.accumulate,
          .fp8 = {at(op.fp8.plain), at(op.fp8.transposed), scale(op.fp8.scale)},
          .column_sums = at(op.column_sums),
          .head_dots = {at(op.head_dots.with), at(op.head_dots.dots)}};
}

template <typename At>
void set_result(kernels::Gemm& gemm, Value out, const Fp8Values& fp8, const At& at) {
  gemm.out = at(out);
  gemm.fp8 = {at(fp8.plain), at(fp8.transposed), static_cast<Fp8Scale*>(at(fp8.scale).data)};
}

template <typename At>
kernels::Gemm gemm_of(const op::MatmulNorm& op, const At& at) {
  const auto scalar = [&](Value value) { return static_cast<float*>(at(value).data); };
  kernels::Gemm gemm = gemm_of(op.matmul, at);
  gemm.norm = {.rstd = at(op.norm.rstd), .epsilon = op.norm.epsilon, .x = gemm.out};
  if (op.mix.a_scale) {
    gemm.mix = {scalar(op.mix.a_scale), scalar(op.mix.b_scale), gemm.out, at(op.mix.b)};
    gemm.norm.x = at(op.mix.out);
  }
  set_result(gemm, op.norm.out, op.norm.fp8, at);
  return gemm;
}

template <typename At>
kernels::Gemm gemm_of(const op::MatmulNormBackward& op, const At& at) {
  const auto scalar = [&](Value value) { return static_cast<float*>(at(value).data); };
  const op::MixBackward& mix = op.mix;
  kernels::Gemm gemm = gemm_of(op.matmul, at);
  gemm.norm = {.backward = true,
               .rstd = at(op.norm.rstd),
               .x = at(op.norm.x),
               .x_is_normalized = op.norm.x_is_normalized,
               .d_x_so_far = at(op.norm.d_x_so_far)};
  gemm.mix = {scalar(mix.a_scale),
              scalar(mix.b_scale),
              at(mix.a),
              at(mix.b),
              at(mix.d_b_so_far),
              at(mix.d_b),
              scalar(mix.d_a_scale),
              scalar(mix.d_b_scale)};
  set_result(gemm, op.result(), op.result_fp8(), at);
  return gemm;
}

// A tensor that only says that its operand is present.
Tensor placeholder(Value value) {
  alignas(256) static std::byte anywhere;
  return value ? Tensor{&anywhere, value.dtype, value.rows, value.cols} : Tensor{};
}

[[maybe_unused]] bool is_bare_rms(const op::Norm& norm) {
  return norm.rstd && !norm.gain && !norm.bias && !norm.mean;
}

[[maybe_unused]] bool is_bare_rms(const op::NormBackward& norm) {
  return norm.rstd && !norm.gain && !norm.mean && !norm.d_bias && !norm.d_x_column_sums &&
         !norm.d_out_scales;
}

std::string key_of(const op::Matmul& op) {
  return fmt::format("{}/{}/{}/{}x{}x{}{}", describe({op}), static_cast<int>(op.layout),
                     name_of(op.a.dtype), op.m(), op.n(), op.k(), op.has_tiny_terms ? "/tiny" : "");
}

}  // namespace

MatmulKernels kernels_for(const op::Matmul& op, const GpuCard& card) {
  const kernels::Gemm gemm = gemm_of(op, placeholder);
  MatmulKernels found;
  found.cublas = kernels::Cublas::supports(gemm) && (!op.bias || op.bias.is_in(Region::master));
  if constexpr (kernels::kHasHopperKernels) {
    found.hopper = card.architecture == 90 && kernels::hopper_gemm_supports(gemm);
  }
  return found;
}

template <typename Fused>
bool has_kernel_for(const Fused& op, const GpuCard& card, bool deterministic) {
  if constexpr (kernels::kHasHopperKernels) {
    kernels::Gemm gemm = gemm_of(op, placeholder);
    gemm.deterministic = deterministic;
    return card.architecture == 90 && is_bare_rms(op.norm) && kernels::hopper_gemm_supports(gemm);
  }
  return false;
}

template bool has_kernel_for(const op::MatmulNorm&, const GpuCard&, bool);
template bool has_kernel_for(const op::MatmulNormBackward&, const GpuCard&, bool);

MatmulLauncher::MatmulLauncher(GpuCard card, int64_t cublas_version, bool deterministic)
    : card_(std::move(card)), deterministic_(deterministic) {
  if (deterministic) return;
  std::string name =
      fmt::format("matmuls-v2-{}-{}-cublas{}.txt", version(), card_.name, cublas_version);
  std::ranges::replace_if(name, [](char letter) { return letter == ' ' || letter == '/'; }, '_');
  try {
    cache_path_ = join_path(cache_folder(), name);
    if (!path_exists(cache_path_)) return;
    std::istringstream lines(read_file(cache_path_, kLargestCacheBytes));
    int choice = 0;
    for (std::string key; lines >> key >> choice;) choices_[key] = choice;
  } catch (const InputError& error) {
    note("timing the matmuls again: {}", error.what());
  }
}

void MatmulLauncher::launch(const op::Matmul& op, const LaunchContext& context) {
  launch_with(choose(op, context), op, context);
}

void MatmulLauncher::launch(const op::MatmulNorm& op, const LaunchContext& context) const {
  launch_on_hopper(gemm_of(op, context.at), context);
}

void MatmulLauncher::launch(const op::MatmulNormBackward& op, const LaunchContext& context) const {
  launch_on_hopper(gemm_of(op, context.at), context);
}

void MatmulLauncher::launch_on_hopper(kernels::Gemm gemm, const LaunchContext& context) const {
  gemm.deterministic = deterministic_;
  gemm.workspace = context.workspace;
  if constexpr (kernels::kHasHopperKernels) kernels::hopper_gemm(gemm, context.stream);
}

void MatmulLauncher::save_choices() {
  if (!has_new_choices_ || cache_path_.empty()) return;
  has_new_choices_ = false;
  std::string lines;
  for (const auto& [key, choice] : choices_) lines += fmt::format("{} {}\n", key, choice);
  try {
    make_folder(parent_folder(cache_path_));
    write_file(cache_path_, lines);
  } catch (const std::runtime_error& error) {
    note("the matmul timings were not kept: {}", error.what());
  }
}

int MatmulLauncher::choose(const op::Matmul& op, const LaunchContext& context) {
  const MatmulKernels able = kernels_for(op, card_);
  if (!able.cublas && !able.hopper) fail_run("no kernel on this card runs {}", key_of(op));
  if (!able.cublas) return kHopper;
  if (deterministic_ || cost_of(op).flops < kLeastFlopsWorthTiming) return 0;

  kernels::Gemm gemm = gemm_of(op, context.at);
  gemm.workspace = context.workspace;
  std::vector<int> candidates(context.cublas.algorithm_count(gemm));
  std::iota(candidates.begin(), candidates.end(), 0);
  if (able.hopper) candidates.push_back(kHopper);
  const std::string key = key_of(op);
  if (choices_.contains(key) && std::ranges::count(candidates, choices_[key]) > 0) {
    return choices_[key];
  }

  // The trials run on the real operands, so a sum that they add to is put back afterwards.
  std::vector<std::byte> sum(op.accumulate ? gemm.out.bytes() : 0);
  const auto copy_sum = [&](void* to, const void* from) {
    kernels::check(cudaMemcpyAsync(to, from, sum.size(), cudaMemcpyDefault, context.stream),
                   "keeping a gradient");
    kernels::check(cudaStreamSynchronize(context.stream), "timing matmuls");
  };
  copy_sum(sum.data(), gemm.out.data);
  // Candidates take turns, so that the clock's drift as the card heats favours none.
  StreamTimer timer(context.stream);
  for (int round = 0; round <= kTimingRounds; ++round) {
    for (const int candidate : candidates) {
      launch_with(candidate, op, context);
      timer.lap();
    }
  }
  const std::vector<NodeTime> laps = timer.finish();
  copy_sum(gemm.out.data, sum.data());

  std::vector<double> totals(candidates.size());
  for (size_t lap = candidates.size(); lap < laps.size(); ++lap) {  // the first round loads code
    totals[lap % candidates.size()] += laps[lap].duration_ms;
  }
  has_new_choices_ = true;
  return choices_[key] = candidates[std::ranges::min_element(totals) - totals.begin()];
}

void MatmulLauncher::launch_with(int choice, const op::Matmul& op,
                                 const LaunchContext& context) const {
  kernels::Gemm gemm = gemm_of(op, context.at);
  if (choice == kHopper) return launch_on_hopper(gemm, context);
  gemm.deterministic = deterministic_;
  gemm.workspace = context.workspace;
  if (op.bias) {
    gemm.bias = context.at(in_region(Region::weights, DType::bf16, op.bias.offset, 1, op.n()));
  }
  context.cublas.gemm(gemm, context.stream, choice);
}

}  // namespace stoker::cuda
