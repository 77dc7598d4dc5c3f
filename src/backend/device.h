#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/cards.h"
#include "backend/collective.h"
#include "compile/memory_plan.h"

namespace stoker {

enum class MatmulChoice : uint8_t { fastest, hopper, cublas };

// What the choice of kernels depends on, beside the card.
struct KernelRequest {
  std::string attention = "auto";  // or a kernel's name, which must then run
  HeadLayout heads;
  int64_t window = 0;  // the shortest in the model
  bool document_mask = false;
  bool deterministic = false;
  bool portable = false;                        // none of the kernels that are for one kind of card
  MatmulChoice matmul = MatmulChoice::fastest;  // where both can run a product

  bool operator==(const KernelRequest&) const = default;
};

// When an op ran, from the start of its program.
struct NodeTime {
  double start_ms = 0;
  double duration_ms = 0;
};

// A graph bound to kernels and addresses.
class Program {
 public:
  virtual ~Program() = default;
  virtual void run() = 0;
  virtual std::vector<NodeTime> run_timed() = 0;  // waits; one entry for each node

  // For memory that moves between runs: change these, and then use run_nodes or run_timed.
  virtual Bindings& bindings() = 0;
  virtual void run_nodes(size_t first, size_t end) = 0;
};

using Allocation = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

// A CPU or one GPU. Programs, copies and fills run in the order given, and may still be running
// when their call returns: only synchronize() waits.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual std::optional<GpuCard> card() const = 0;  // none for the CPU
  virtual int64_t free_bytes() const = 0;

  // Tells this very card, with its driver and libraries, from any other. Empty if it cannot.
  virtual std::string fingerprint() const { return {}; }

  // Picks and tries the kernels that later programs use. The result lives as long as the device.
  virtual const Target& select_kernels(const KernelRequest& request) = 0;

  // Aligned to 256 bytes, contents arbitrary. Host memory is pinned, for copies that overlap work.
  virtual Allocation allocate(int64_t bytes) = 0;
  virtual Allocation allocate_host(int64_t bytes) = 0;

  // In any direction between host and device.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  // Gathers `rows` pieces of `row_bytes` that start `from_stride` bytes apart.
  virtual void copy_rows(void* to, const void* from, int64_t rows, int64_t row_bytes,
                         int64_t from_stride) = 0;
  virtual void fill(void* to, uint8_t byte, int64_t bytes) = 0;
  virtual void synchronize() = 0;
  // Waits only for what was given before `meanwhile` is called.
  virtual void synchronize_before(const std::function<void()>& meanwhile) { meanwhile(); }

  // From now on this thread gives the work, and it goes to another library's CUDA stream.
  virtual void use_stream(void* /*stream*/) {}

  // Optional: generates the kernels of several graphs at once, so that they compile in parallel.
  virtual void prepare(const std::vector<const Graph*>& /*graphs*/) {}

  // Leaves the regions and the arena as they are.
  virtual std::unique_ptr<Program> compile(const Graph& graph, const Bindings& bindings) = 0;

  // Joins the other ranks' devices. The CPU gives nothing, as `host` can reach its memory.
  virtual std::unique_ptr<Collective> connect(HostCollective& /*host*/) { return nullptr; }

  // The rate of a large matmul, for a card whose peak is not in the table.
  virtual double measure_tflops() = 0;
};

// `name` is auto, cpu, cuda or cuda:N. With auto, a GPU that cannot be used is logged.
std::unique_ptr<Device> open_device(const std::string& name);

// The kernels that a card would get, without touching one.
std::unique_ptr<Target> target_for(const GpuCard& card, const KernelRequest& request);

}  // namespace stoker
