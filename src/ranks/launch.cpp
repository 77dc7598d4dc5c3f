#include "ranks/launch.h"

#include <omp.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "backend/machine.h"
#include "core/error.h"
#include "core/log.h"
#include "ranks/gpu_choice.h"
#include "ranks/rendezvous.h"

namespace stoker {
namespace {

using RankMain = std::function<int(Ranks&)>;

// The ranks that this process has started. They have nothing to save, and never outlive it.
class Children {
 public:
  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  ~Children() {
    for (const pid_t child : ids_) kill(child, SIGKILL);
    for (const pid_t child : ids_) waitpid(child, nullptr, 0);
  }

  void start(const std::function<int()>& work) {
    std::fflush(nullptr);
    const pid_t parent = getpid();
    const pid_t child = fork();
    if (child < 0) fail_run("cannot start another rank: {}", std::strerror(errno));
    if (child > 0) return ids_.push_back(child);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(getppid() == parent ? work() : 1);
  }

 private:
  std::vector<pid_t> ids_;
};

void validate(const Placement& place, int64_t copies) {
  if (place.count < 1 || place.count > kMostRanks / copies || place.rank < 0 ||
      place.rank >= place.count) {
    fail_input(
        "this process is to be number {} of {}; numbers start at 0, and a run has from 1 to {} "
        "ranks",
        place.rank, place.count, kMostRanks);
  }
  if (copies > 1 && place.count > 1 && place.meeting == Placement::Meeting::mpi) {
    fail_input(
        "under mpirun each process is one rank; leave --gpus out, and give their number to -np");
  }
}

Placement place_of_copy(Placement place, int64_t copy, int64_t copies) {
  place.rank = place.rank * copies + copy;
  place.local_rank = place.local_rank * copies + copy;
  place.count *= copies;
  place.local_count *= copies;
  place.copies = copies;
  return place;
}

int run_rank(const Placement& place, Socket listener, const RankMain& body) {
  const double seconds = rank_timeout_seconds();
  const bool by_mpi = place.meeting == Placement::Meeting::mpi;
  Ranks ranks(
      place,
      by_mpi ? open_mpi() : socket_collective(place, meet(place, std::move(listener), seconds)),
      seconds);
  const int status = body(ranks);
  std::fflush(nullptr);
  ranks.close();
  return status;
}

// Most errors reach the parent too, which then ends its children, so that each is told once.
int or_exit_with_error(int64_t rank, const std::function<int()>& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    sleep(1);
    note("error: rank {}: {}", rank, error.what());
    _exit(1);
  }
}

// The inner handler speaks while the sockets are open: the parent would not wait once they close.
int run_child(const Placement& place, const RankMain& body) {
  const RankMain guarded = [&](Ranks& ranks) {
    return or_exit_with_error(place.rank, [&] { return body(ranks); });
  };
  return or_exit_with_error(place.rank, [&] { return run_rank(place, {}, guarded); });
}

}  // namespace

int run_as_ranks(Placement place, int64_t copies, const RankMain& body) {
  validate(place, checked_gpu_count(copies));
  if (place.count * copies == 1) return body(Ranks::alone());
  // NCCL's own rendezvous would otherwise listen on the host's network.
  if (place.on_one_host() || place.address.host == kLoopback) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }

  Socket listener;
  if (place.count == 1) {
    listener = Socket::listen({kLoopback, 0});
    place = {.address = {kLoopback, listener.port()}, .key = std::random_device()()};
  }
  Children children;
  for (int64_t copy = 1; copy < copies; ++copy) {
    children.start([&] {
      listener = {};
      return run_child(place_of_copy(place, copy, copies), body);
    });
  }
  return run_rank(place_of_copy(place, 0, copies), std::move(listener), body);
}

std::unique_ptr<Device> open_device(const std::string& name, const Ranks& ranks) {
  if (ranks.count() == 1) return open_device(name);
  const Placement& place = ranks.place();
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    omp_set_num_threads(std::max(omp_get_num_procs() / static_cast<int>(place.local_count), 1));
  }
  if (name != "auto" && name != "cuda") return open_device(name);
  const int64_t gpus = std::ssize(inspect_gpus().cards);
  if (gpus == 0) return open_device(name);
  const GpuChoice choice = choose_gpu(place, gpus);
  if (!choice.warning.empty()) note("warning: {}", choice.warning);
  return open_device(gpus == 1 ? name : fmt::format("cuda:{}", choice.index));
}

}  // namespace stoker
