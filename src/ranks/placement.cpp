#include "ranks/placement.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "core/error.h"
#include "core/log.h"

namespace stoker {
namespace {

constexpr int64_t kDefaultTimeoutSeconds = 300;

// Slurm's steps take ports from a range below those that Linux hands out.
constexpr int64_t kFirstSlurmPort = 20000;
constexpr int64_t kSlurmPorts = 9000;
constexpr int64_t kInteractiveSlurmStep = 0xfffffffa;  // the shell that salloc may open

std::string text_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

int64_t number_of(const char* variable, int64_t otherwise) {
  const std::string text = text_of(variable);
  if (text.empty()) return otherwise;
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0') {
    fail_input("the environment variable {} is '{}', but should be a whole number", variable, text);
  }
  return number;
}

Placement from_torchrun() {
  Placement place{number_of("RANK", 0), number_of("WORLD_SIZE", 1), number_of("LOCAL_RANK", 0),
                  number_of("LOCAL_WORLD_SIZE", 1)};
  // torchrun itself listens on MASTER_PORT.
  place.address =
      Address::parse(fmt::format("{}:{}", place.on_one_host() ? kLoopback : text_of("MASTER_ADDR"),
                                 number_of("MASTER_PORT", 29500) + 1));
  return place;
}

Placement from_mpirun() {
  return {number_of("OMPI_COMM_WORLD_RANK", 0), number_of("OMPI_COMM_WORLD_SIZE", 1),
          number_of("OMPI_COMM_WORLD_LOCAL_RANK", 0), number_of("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
          Placement::Meeting::mpi};
}

// `srun -n 8 --pty bash` gives the shell of task 0 the variables of eight tasks. A second srun
// inherits SLURM_PTY_PORT, and its tasks may be scripts; but only a command typed at a prompt has
// both a terminal and a process group other than its task's.
bool was_typed_in_slurm_shell() {
  if (number_of("SLURM_STEP_ID", 0) == kInteractiveSlurmStep) return true;
  if (text_of("SLURM_PTY_PORT").empty() || number_of("SLURM_PROCID", 0) != 0) return false;
  const auto task = static_cast<pid_t>(number_of("SLURM_TASK_PID", 0));
  const Descriptor terminal(open("/dev/tty", O_RDONLY | O_CLOEXEC));
  return task == 0 || (terminal.number() >= 0 && getpgid(task) != getpgrp());
}

Placement from_srun() {
  if (number_of("SLURM_STEP_NUM_TASKS", 1) > 1 && was_typed_in_slurm_shell()) {
    note(
        "this is an interactive Slurm shell, so its other tasks take no part; for several GPUs, "
        "add --gpus N or put srun before the command");
    return {};
  }
  Placement place{number_of("SLURM_PROCID", 0), number_of("SLURM_STEP_NUM_TASKS", 1),
                  number_of("SLURM_LOCALID", 0)};
  const int64_t hosts = std::max<int64_t>(number_of("SLURM_STEP_NUM_NODES", 1), 1);
  place.local_count = (place.count + hosts - 1) / hosts;
  const int64_t step = 16 * number_of("SLURM_JOB_ID", 0) + number_of("SLURM_STEP_ID", 0);
  place.address = {hosts == 1 ? kLoopback : first_slurm_host(text_of("SLURM_STEP_NODELIST")),
                   static_cast<int32_t>(kFirstSlurmPort + step % kSlurmPorts)};
  place.key = step;
  return place;
}

}  // namespace

// One launcher may run inside another, so the innermost comes first.
Placement placement_from_environment() {
  if (!text_of("RANK").empty() && !text_of("MASTER_ADDR").empty()) return from_torchrun();
  if (!text_of("OMPI_COMM_WORLD_SIZE").empty()) return from_mpirun();
  if (!text_of("SLURM_STEP_NUM_TASKS").empty()) return from_srun();
  return {};
}

int32_t checked_gpu_count(int64_t gpus) {
  if (gpus < 1 || gpus > kMostRanks) {
    fail_input("--gpus is {}, but should be from 1 to {}", gpus, kMostRanks);
  }
  return static_cast<int32_t>(gpus);
}

std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

double rank_timeout_seconds() {
  const int64_t seconds = number_of("STOKER_RANK_TIMEOUT", kDefaultTimeoutSeconds);
  if (seconds == 0) fail_input("STOKER_RANK_TIMEOUT is 0; give the seconds that ranks may wait");
  return static_cast<double>(seconds);
}

}  // namespace stoker
