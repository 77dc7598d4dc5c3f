#include "backend/cuda/nccl_collective.h"

#include <array>

#include "core/error.h"
#include "core/nvidia_library.h"

namespace stoker::cuda {
namespace {

using kernels::check;

// NCCL 2's binary interface, so that building needs no NCCL.
using Communicator = void*;
struct UniqueId {
  std::array<std::byte, 128> bytes;
};
constexpr int kUint8 = 1;
constexpr int kFloat32 = 7;
constexpr int kSum = 0;

// An exchange takes its few blocks ahead of the backward pass's next kernel.
std::shared_ptr<CUstream_st> start_urgent_stream() {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "asking for streams' priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "making a stream");
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<CUevent_st> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  return {event, cudaEventDestroy};
}

class NcclCollective final : public Collective {
 public:
  NcclCollective(HostCollective& host, cudaStream_t compute) : compute_(compute) {
    UniqueId id{};
    if (host.rank() == 0) call("ncclGetUniqueId", &id);
    host.share(std::array{Stretch{id.bytes.data(), sizeof(id), 0}});
    host.finish();
    call("ncclCommInitRank", &communicator_, host.count(), id, host.rank());
  }

  NcclCollective(const NcclCollective&) = delete;
  NcclCollective& operator=(const NcclCollective&) = delete;

  // Unlike ncclCommDestroy, this ends kernels that are waiting for a rank that has failed.
  ~NcclCollective() override { abort_(communicator_); }

  void sum(std::span<const Stretch> stretches) override {
    as_group(stretches, [&](const Stretch& stretch) {
      const size_t floats = stretch.bytes / sizeof(float);
      if (stretch.owner == kEveryRank) {
        start("ncclAllReduce", stretch.data, floats, kFloat32, kSum);
      } else {
        start("ncclReduce", stretch.data, floats, kFloat32, kSum, stretch.owner);
      }
    });
  }

  void share(std::span<const Stretch> stretches) override {
    as_group(stretches, [&](const Stretch& stretch) {
      start("ncclBroadcast", stretch.data, static_cast<size_t>(stretch.bytes), kUint8,
            stretch.owner);
    });
  }

  void finish() override { order(stream_.get(), compute_); }

  void stamp(Moment& moment) override {
    const auto set = [](void* to) { *static_cast<Moment*>(to) = std::chrono::steady_clock::now(); };
    check(cudaLaunchHostFunc(stream_.get(), set, &moment), "timing an exchange");
  }

 private:
  template <typename... Args>
  void call(const char* name, Args... args) const {
    const int status = reinterpret_cast<int (*)(Args...)>(library_.symbol(name))(args...);
    if (status == 0) return;
    const auto text = reinterpret_cast<const char* (*)(int)>(library_.symbol("ncclGetErrorString"));
    fail_run(
        "{}: {}. Each rank needs a GPU of its own, and should see all of the host's (Slurm: "
        "--gpu-bind=none). NCCL_DEBUG=WARN says more",
        name, text(status));
  }

  template <typename... Args>
  void start(const char* name, std::byte* in_place, Args... args) const {
    call(name, in_place, in_place, args..., communicator_, stream_.get());
  }

  template <typename Start>
  void as_group(std::span<const Stretch> stretches, const Start& start_one) const {
    order(compute_, stream_.get());
    call("ncclGroupStart");
    for (const Stretch& stretch : stretches) start_one(stretch);
    call("ncclGroupEnd");
  }

  void order(cudaStream_t first, cudaStream_t then) const {
    check(cudaEventRecord(event_.get(), first), "ordering streams");
    check(cudaStreamWaitEvent(then, event_.get()), "ordering streams");
  }

  SharedLibrary library_ = open_nvidia_library({"libnccl.so.2"});
  int (*abort_)(Communicator) =
      reinterpret_cast<int (*)(Communicator)>(library_.symbol("ncclCommAbort"));
  cudaStream_t compute_;
  std::shared_ptr<CUstream_st> stream_ = start_urgent_stream();
  std::shared_ptr<CUevent_st> event_ = make_event();
  Communicator communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Collective> open_nccl(HostCollective& host, cudaStream_t compute) {
  return std::make_unique<NcclCollective>(host, compute);
}

}  // namespace stoker::cuda
