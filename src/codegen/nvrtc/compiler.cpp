#include "codegen/nvrtc/compiler.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <optional>
#include <thread>
#include <unordered_map>

#include "codegen/nvrtc/embedded_headers.h"
#include "codegen/nvrtc/kernel_cache.h"
#include "codegen/nvrtc/location.h"
#include "codegen/nvrtc/nvrtc.h"
#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/files.h"

namespace stoker::codegen {
namespace {

// One distinct source.
struct Job {
  const KernelSource* source;
  uint64_t key;
  std::optional<KernelBinary> binary;
  std::exception_ptr error;
};

// All that decides a kernel's code, other than its source and its architecture.
uint64_t compiler_key(const NvrtcFile& file) {
  Checksum sum;
  const auto add = [&](std::string_view text) {
    sum.add_number(text.size());
    sum.add(text);
  };
  sum.add_number(file.identity);
  for (const std::string& option : common_options()) add(option);
  if (const char* flags = std::getenv("NVRTC_APPEND_FLAGS")) add(flags);  // NVRTC reads it
  for (const EmbeddedHeader& header : embedded_headers()) {
    add(header.name);
    add(header.text);
  }
  return sum.value();
}

uint64_t kernel_key(uint64_t compiler, const KernelSource& source) {
  Checksum sum;
  sum.add_number(compiler);
  sum.add_number(source.architecture);
  sum.add(source.text);
  return sum.value();
}

// The compiler recurses deeply, and a std::thread's stack is 2 MiB under `ulimit -s unlimited`.
template <typename Work>
void run_on_threads(size_t count, Work& work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 64 * kMiB);
  const auto start = [](void* argument) -> void* {
    (*static_cast<Work*>(argument))();
    return nullptr;
  };
  std::vector<pthread_t> threads;
  pthread_t thread{};
  while (threads.size() < count && pthread_create(&thread, &attributes, start, &work) == 0) {
    threads.push_back(thread);
  }
  pthread_attr_destroy(&attributes);
  if (threads.empty()) work();
  for (const pthread_t started : threads) pthread_join(started, nullptr);
}

void compile_all(std::vector<Job*> jobs, const Nvrtc& nvrtc, const KernelCache& cache) {
  // The longest goes first, so that the cores end together.
  std::ranges::stable_sort(jobs, std::greater(), [](Job* job) { return job->source->text.size(); });
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t index = next++; index < jobs.size(); index = next++) {
      Job& job = *jobs[index];
      try {
        job.binary = cache.load(job.key);  // another rank may have compiled it by now
        if (job.binary) continue;
        job.binary = nvrtc.compile(*job.source);
        cache.store(job.key, *job.binary);
      } catch (...) {
        job.error = std::current_exception();
        next = jobs.size();
      }
    }
  };
  run_on_threads(std::min<size_t>(jobs.size(), std::thread::hardware_concurrency()), work);
  cache.prune();
  for (const Job* job : jobs) {
    if (job->error) std::rethrow_exception(job->error);
  }
}

}  // namespace

std::vector<KernelBinary> compile_kernels(std::span<const KernelSource> sources) {
  if (sources.empty()) return {};
  const NvrtcFile file = find_nvrtc();
  const uint64_t compiler = compiler_key(file);
  const KernelCache cache(kernel_cache_folder());

  std::unordered_map<uint64_t, Job> jobs;
  std::vector<const Job*> job_of_source;
  std::vector<Job*> missing;
  for (const KernelSource& source : sources) {
    const uint64_t key = kernel_key(compiler, source);
    const auto [place, is_new] = jobs.try_emplace(key, Job{&source, key});
    Job& job = place->second;
    job_of_source.push_back(&job);
    if (!is_new) continue;
    job.binary = cache.load(key);
    if (!job.binary) missing.push_back(&job);
  }
  if (!missing.empty()) compile_all(missing, Nvrtc(file.path), cache);

  std::vector<KernelBinary> binaries;
  for (const Job* job : job_of_source) binaries.push_back(*job->binary);
  return binaries;
}

uint64_t compiler_identity() { return compiler_key(find_nvrtc()); }

std::string kernel_cache_folder() { return join_path(cache_folder(), "kernels"); }

CompilerCheck check_compiler(int32_t architecture) {
  const KernelSource source{"check", R"(#include "core/arithmetic.h"
extern "C" __global__ void check(int64_t* value) { *value = stoker::round_up(*value, 8); })",
                            architecture};
  const NvrtcFile file = find_nvrtc();
  const Nvrtc nvrtc(file.path);
  const KernelBinary binary = nvrtc.compile(source);
  const KernelCache cache(kernel_cache_folder());
  return {nvrtc.version(), file.path, !binary.is_ptx,
          cache.store(kernel_key(compiler_key(file), source), binary)};
}

}  // namespace stoker::codegen
