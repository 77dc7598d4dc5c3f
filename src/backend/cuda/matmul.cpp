#include "backend/cuda/matmul.h"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "backend/cuda/stream_timer.h"
#include "compile/cost.h"
#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/version.h"
#include "kernels/build_info.h"
#include "kernels/vendor/cublas.h"

namespace stoker::cuda {
namespace {

constexpr int kHopper = -1;  // other choices number cuBLASLt's algorithms
constexpr int kTimingRounds = 3;
constexpr double kLeastFlopsWorthTiming = 1e10;
constexpr int64_t kLargestCacheBytes = int64_t{16} << 20;

kernels::Gemm gemm_of(const op::Matmul& op, const LaunchContext& context, bool deterministic) {
  const Bindings& at = context.at;
  return {.layout = op.layout,
          .a = at(op.a),
          .b = at(op.b),
          .a_scale = at(op.a_scale).as<Fp8Scale>(),
          .b_scale = at(op.b_scale).as<Fp8Scale>(),
          .has_tiny_terms = op.has_tiny_terms,
          .out = at(op.out),
          .accumulate = op.accumulate,
          .deterministic = deterministic,
          .workspace = context.workspace};
}

kernels::Gemm for_cublas(const op::Matmul& op, const LaunchContext& context) {
  kernels::Gemm gemm = gemm_of(op, context, false);
  const PlainForm form = plain_form(op).value();
  gemm.out = context.at(form.out);
  gemm.residual = context.at(form.residual);
  if (form.bias)
    gemm.bias = context.at(in_region(Region::weights, DType::bf16, form.bias.offset, 1, op.n()));
  return gemm;
}

std::string key_of(const op::Matmul& op) {
  const PlainForm form = plain_form(op).value_or(PlainForm{});
  return fmt::format("{}/{}/{}/{}x{}x{}{}{}{}", static_cast<int>(op.layout), name_of(op.a.dtype),
                     name_of(form.out.dtype), op.m(), op.n(), op.k(), form.bias ? "/bias" : "",
                     form.residual ? "/residual" : "", op.has_tiny_terms ? "/tiny" : "");
}

}  // namespace

MatmulLauncher::MatmulLauncher(GpuCard card, int64_t cublas_version, const KernelRequest& request)
    : card_(std::move(card)), deterministic_(request.deterministic), preferred_(request.matmul) {
  if (deterministic_) return;
  std::string name = fmt::format("matmuls-v3-{}-{}-sm{}-cublas{}.txt", version(), card_.name,
                                 card_.architecture, cublas_version);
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
  const MatmulKernels able = kernels_for(op, card_, deterministic_);
  if (!able.cublas && !able.hopper) fail_run("no kernel on this card runs {}", key_of(op));
  if (!able.cublas || (able.hopper && preferred_ == MatmulChoice::hopper)) return kHopper;
  if (preferred_ == MatmulChoice::cublas) return 0;
  if (deterministic_ || cost_of(op).flops < kLeastFlopsWorthTiming) return 0;

  const kernels::Gemm gemm = for_cublas(op, context);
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
  if (choice != kHopper)
    return context.cublas.gemm(for_cublas(op, context), context.stream, choice);
  if constexpr (kernels::kHasHopperKernels) {
    const kernels::Gemm gemm = gemm_of(op, context, deterministic_);
    if (is_fp8_weight_gradient(op)) return kernels::hopper_weight_gradient(gemm, context.stream);
    const codegen::Code& code = *context.code;
    Body sizes{.rows = op.m(), .length = op.body.length, .first_row = op.body.first_row};
    kernels::Epilogue epilogue{context.kernel,
                               context.at(op.second_b),
                               {},
                               bind(code.binding, sizes, context.at, {}),
                               code.exchanged_sums};
    for (const auto& [value, is_transposed] : code.matrices) {
      epilogue.matrices.push_back({context.at(value), is_transposed});
    }
    kernels::hopper_gemm(gemm, epilogue, context.stream);
  }
}

}  // namespace stoker::cuda
