#include "train/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <initializer_list>

namespace stoker {
namespace {

std::atomic<int> first_signal{0};
std::atomic<int64_t> caught_at_ms{0};

void remember(int number) {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now_ms = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (first_signal == 0) {
    caught_at_ms = now_ms;
    first_signal = number;
  } else if (number == SIGINT && now_ms - caught_at_ms >= 1000) {
    // Not sooner: `timeout` and process groups deliver one signal twice.
    _exit(128 + SIGINT);
  }
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = remember;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);

  // Batch schedulers give notice with SIGUSR1, and a limit on CPU time with SIGXCPU.
  for (const int number : {SIGHUP, SIGUSR1, SIGXCPU}) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // nohup still works
  }

  // A closed pipe or a limit on file size must not end a run before it has saved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

int stop_signal() { return first_signal; }

}  // namespace stoker
