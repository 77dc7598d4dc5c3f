#include "backend/cuda/cuda_device.h"

#include <algorithm>
#include <list>

#include "backend/cuda/attention_trial.h"
#include "backend/cuda/cuda_program.h"
#include "backend/cuda/nccl_collective.h"
#include "backend/machine.h"
#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/random.h"
#include "kernels/device_buffer.h"
#include "kernels/timing.h"
#include "kernels/vendor/cublas.h"

namespace stoker::cuda {
namespace {

using kernels::check;

std::shared_ptr<CUstream_st> start_stream(int index) {
  check(cudaSetDevice(index), "opening the GPU");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return {stream, cudaStreamDestroy};
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, GpuCard card)
      : index_(index),
        card_(std::move(card)),
        own_stream_(start_stream(index)),
        stream_(own_stream_.get()),
        shelf_(static_cast<int32_t>(card_.architecture)) {}

  std::string name() const override { return card_.name; }
  std::optional<GpuCard> card() const override { return card_; }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return static_cast<int64_t>(free);
  }

  std::string fingerprint() const override {
    int index = 0, driver = 0;
    cudaDeviceProp properties{};
    check(cudaGetDevice(&index), "finding the current GPU");
    check(cudaGetDeviceProperties(&properties, index), "reading the card's properties");
    check(cudaDriverGetVersion(&driver), "asking for the driver's version");
    return fmt::format("{} {} {} {} {} {}", card_.name,
                       checksum(properties.uuid.bytes, sizeof(properties.uuid.bytes)), driver,
                       driver_release(), cublas_.version(), codegen::compiler_identity());
  }

  const Target& select_kernels(const KernelRequest& request) override {
    if (const auto known = std::ranges::find(selections_, request, &Selection::request);
        known != selections_.end()) {
      selections_.splice(selections_.end(), selections_, known);
      return known->target;
    }
    cudaGetLastError();  // of a launch that an earlier selection failed
    const GpuCard card = as_requested(card_, request);
    selections_.push_back({request,
                           {card, select_attention(card_, request), request.deterministic},
                           {card, cublas_.version(), request}});
    return selections_.back().target;
  }

  Allocation allocate(int64_t bytes) override {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) {
      fail_run(
          "could not take {} MiB of GPU memory, with {} MiB free ({}). Stop other programs on this "
          "card, or set train.memory_gib lower",
          bytes / kMiB, free_bytes() / kMiB, cudaGetErrorString(cudaGetLastError()));
    }
    return {static_cast<std::byte*>(data), cudaFree};
  }

  Allocation allocate_host(int64_t bytes) override {
    void* data = nullptr;
    check(cudaMallocHost(&data, bytes), "allocating pinned memory");
    return {static_cast<std::byte*>(data), cudaFreeHost};
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
  }

  void copy_rows(void* to, const void* from, int64_t rows, int64_t row_bytes,
                 int64_t from_stride) override {
    check(cudaMemcpy2DAsync(to, row_bytes, from, from_stride, row_bytes, rows, cudaMemcpyDefault,
                            stream_),
          "copying rows");
  }

  void fill(void* to, uint8_t byte, int64_t bytes) override {
    check(cudaMemsetAsync(to, byte, bytes, stream_), "filling memory");
  }

  void synchronize() override { check(cudaStreamSynchronize(stream_), "running on the GPU"); }

  void synchronize_before(const std::function<void()>& meanwhile) override {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    const std::shared_ptr<CUevent_st> owned(event, cudaEventDestroy);
    check(cudaEventRecord(event, stream_), "marking the stream");
    meanwhile();
    check(cudaEventSynchronize(event), "running on the GPU");
  }

  void use_stream(void* stream) override {
    check(cudaSetDevice(index_), "choosing the GPU");
    stream_ = static_cast<cudaStream_t>(stream);
  }

  void prepare(const std::vector<const Graph*>& graphs) override {
    stock_kernels(graphs, launchers());
  }

  std::unique_ptr<Program> compile(const Graph& graph, const Bindings& bindings) override {
    return make_program(graph, bindings, launchers());
  }

  std::unique_ptr<Collective> connect(HostCollective& host) override {
    return open_nccl(host, stream_);
  }

  double measure_tflops() override {
    constexpr int64_t kSide = 4096;
    Random random(0);
    std::vector<uint16_t> values(kSide * kSide);  // zeros would run faster than real data
    for (uint16_t& value : values)
      value = float_to_bf16(static_cast<float>(random.uniform() - 0.5));
    const kernels::DeviceBuffer in(values);
    const kernels::DeviceBuffer out(in.bytes());
    const Tensor operand{in.data(), DType::bf16, kSide, kSide};
    const kernels::Gemm gemm{
        .a = operand, .b = operand, .out = {out.data(), DType::bf16, kSide, kSide}};
    const double ms = kernels::median_milliseconds([&] { cublas_.gemm(gemm, nullptr); }, 0.1);
    return 2.0 * kSide * kSide * kSide / ms / 1e9;
  }

 private:
  struct Selection {
    KernelRequest request;
    CudaTarget target;
    MatmulLauncher matmul;
  };

  Launchers launchers() {
    if (selections_.empty()) fail_run("select_kernels must come before compile");
    Selection& selection = selections_.back();
    return {selection.target, selection.matmul, cublas_, shelf_, stream_};
  }

  int index_;
  GpuCard card_;
  std::shared_ptr<CUstream_st> own_stream_;
  cudaStream_t stream_;
  kernels::Cublas cublas_;
  KernelShelf shelf_;
  std::list<Selection> selections_;  // programs point into the earlier ones
};

}  // namespace

std::unique_ptr<Device> open_gpu(int index, const GpuCard& card) {
  return std::make_unique<CudaDevice>(index, card);
}

}  // namespace stoker::cuda
