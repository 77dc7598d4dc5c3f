#include "backend/cpu/cpu_device.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "backend/cpu/blas.h"
#include "backend/cpu/host.h"
#include "backend/cpu/kernels.h"
#include "compile/cost.h"
#include "core/error.h"

namespace stoker {
namespace cpu {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void run_op(Context& context, const KernelOp& op) {
  std::visit([&](const auto& typed) { run(context, typed); }, op);
}

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(int threads) : threads_(threads) {}

  DType compute_type() const override { return DType::f32; }

  bool can_fuse(const KernelOp& /*op*/) const override { return true; }

  // A chunk's logits stay in the cache, so a softmax in the matmul would spare nothing.
  Abilities abilities() const override { return {.transposes_fp8_operand = true}; }

  int64_t workspace_bytes(const KernelOp& op) const override {
    Context rehearsal(threads_);
    run_op(rehearsal, op);
    return rehearsal.scratch_bytes();
  }

  std::string kernel_name(const KernelOp& op) const override {
    return std::holds_alternative<op::Matmul>(op) ? "openblas" : "cpu";
  }

  // Enough rows for efficient products, and few enough to stay in the last cache.
  int64_t loss_chunk_rows(int64_t vocab) const override {
    constexpr int64_t kLogits = 4 * kMiB;
    return std::max<int64_t>(256, kLogits / vocab / 128 * 128);
  }

 private:
  int threads_;
};

// Gathering threads costs more than they gain on, say, one token of a small model.
int useful_threads(const Graph& graph, int threads) {
  constexpr double kLeastFlops = 1e7;
  constexpr double kLeastBytes = 32 * kMiB;
  double flops = 0, bytes = 0;
  for (const Node& node : graph.nodes) {
    const Cost cost = cost_of(node.op);
    if ((flops += cost.flops) > kLeastFlops || (bytes += cost.bytes) > kLeastBytes) return threads;
  }
  return 1;
}

class CpuProgram final : public Program {
 public:
  CpuProgram(int threads, const Graph& graph, Bindings bindings)
      : threads_(threads), team_(threads), nodes_(graph.nodes), bindings_(std::move(bindings)) {}

  void run() override { run_nodes(0, nodes_.size()); }

  Bindings& bindings() override { return bindings_; }

  void run_nodes(size_t first, size_t end) override {
    team_.lead([&] {
      for (size_t node = first; node < end; ++node) run_node(node);
    });
  }

  std::vector<NodeTime> run_timed() override {
    std::vector<NodeTime> times(nodes_.size());
    const Clock::time_point start = Clock::now();
    team_.lead([&] {
      for (size_t node = 0; node < nodes_.size(); ++node) {
        times[node].start_ms = milliseconds_since(start);
        run_node(node);
        times[node].duration_ms = milliseconds_since(start) - times[node].start_ms;
      }
    });
    return times;
  }

 private:
  void run_node(size_t node) {
    Context context(threads_, team_, bindings_, bindings_.workspace(node).as<std::byte>());
    run_op(context, nodes_[node].op);
  }

  int threads_;
  Team team_;
  std::vector<Node> nodes_;
  Bindings bindings_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads), target_(threads) {}

  std::string name() const override {
    return fmt::format("{}, {} thread{}", processor_name(), threads_, threads_ == 1 ? "" : "s");
  }
  std::optional<GpuCard> card() const override { return std::nullopt; }
  int64_t free_bytes() const override { return available_memory(); }

  const Target& select_kernels(const KernelRequest& request) override {
    if (request.attention != "auto" && request.attention != "cpu" && !request.portable) {
      fail_input("train.attention: '{}' needs a GPU, and this run is on the CPU. Set it to auto",
                 request.attention);
    }
    return target_;
  }

  // Huge pages spare the TLB, which strided matrices would overrun.
  Allocation allocate(int64_t bytes) override {
    const int64_t alignment = bytes >= kHugePage ? kHugePage : 256;
    const int64_t size = round_up(std::max<int64_t>(bytes, 1), alignment);
    auto* memory = static_cast<std::byte*>(std::aligned_alloc(alignment, size));
    if (memory == nullptr) fail_run("out of memory: cannot allocate {} MiB", size / kMiB);
    if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
    return {memory, [](std::byte* allocated) { std::free(allocated); }};
  }
  Allocation allocate_host(int64_t bytes) override { return allocate(bytes); }

  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  void copy_rows(void* to, const void* from, int64_t rows, int64_t row_bytes,
                 int64_t from_stride) override {
    for (int64_t r = 0; r < rows; ++r) {
      copy(static_cast<std::byte*>(to) + r * row_bytes,
           static_cast<const std::byte*>(from) + r * from_stride, row_bytes);
    }
  }
  void fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0) std::memset(to, byte, bytes);
  }
  void synchronize() override {}

  std::unique_ptr<Program> compile(const Graph& graph, const Bindings& bindings) override {
    load_blas();
    return std::make_unique<CpuProgram>(useful_threads(graph, threads_), graph, bindings);
  }

  // Every thread multiplies matrices that stay in its cache. The best of a few tries counts.
  double measure_tflops() override {
    constexpr int64_t kSide = 384;
    constexpr int kTries = 20;
    load_blas();
    std::vector<float> values(kSide * kSide * 2 * threads_, 1);
    const ThreadScratch pairs{{values.data(), 2 * kSide * threads_, kSide, kSide}, 2 * kSide};
    double best_ms = INFINITY;
    Team team(threads_);
    team.lead([&] {
      for (int attempt = 0; attempt < kTries; ++attempt) {
        const Clock::time_point start = Clock::now();
        team.share(threads_, [&](int64_t) {
          const Matrix in = pairs.mine().row_range(0, kSide);
          multiply(MatmulLayout::nt, in, in, pairs.mine().row_range(kSide, kSide));
        });
        best_ms = std::min(best_ms, milliseconds_since(start));
      }
    });
    return 2.0 * kSide * kSide * kSide * threads_ / best_ms * 1e-9;
  }

 private:
  static constexpr int64_t kHugePage = 2 * kMiB;

  int threads_;
  CpuTarget target_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> open_cpu_device(int threads) {
  return std::make_unique<cpu::CpuDevice>(threads > 0 ? threads : cpu::Team::available_threads());
}

}  // namespace stoker
