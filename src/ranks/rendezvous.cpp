#include "ranks/rendezvous.h"

#include <unistd.h>

#include <array>
#include <random>
#include <sstream>
#include <thread>

#include "core/error.h"
#include "core/log.h"

namespace stoker {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPause(10);
constexpr std::chrono::seconds kSilentWait(3);
constexpr const char* kEveryInterface = "0.0.0.0";
constexpr size_t kMostStrangers = 256;
constexpr size_t kMostNamed = 8;

// The last byte is the version of all that ranks say to each other.
constexpr uint64_t kHello = 0x73746f6b65720001;
constexpr uint64_t kWelcome = ~kHello;

struct Greeting {
  uint64_t word = kHello;
  uint64_t key = 0;
  int64_t rank = 0;
  int64_t count = 0;
};

std::string address_file(const Placement& place) {
  return join_path(place.folder, "stoker_rendezvous");
}

std::string own_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// A name may not resolve until its host has been up for a moment.
Socket listen_when_known(const Placement& place, Moment deadline) {
  const Address& address = place.address;
  while (!address.is_known() && Clock::now() < deadline) std::this_thread::sleep_for(50 * kPause);
  if (place.on_one_host() || !address.is_own_name_for_loopback()) return Socket::listen(address);
  note(
      "{} means loopback on this host, which other hosts cannot reach, so rank 0 listens on every "
      "interface; to pick one, give its IP address",
      address.host);
  return Socket::listen({kEveryInterface, address.port});
}

std::string missing_ranks(const std::vector<Socket>& sockets) {
  std::string names;
  size_t named = 0;
  for (size_t rank = 1; rank < sockets.size(); ++rank) {
    if (sockets[rank]) continue;
    if (++named > kMostNamed) return names + " and more";
    names += fmt::format("{}{}", names.empty() ? "" : ", ", rank);
  }
  return names;
}

// Whatever does not greet as a rank of this run is dropped.
void admit(Socket caller, const Placement& place, std::vector<Socket>& sockets) {
  Greeting greeting;
  if (!caller.receive(&greeting, sizeof(greeting))) return;
  if (greeting.word != kHello || greeting.key != place.key) return;
  if (greeting.count != place.count || greeting.rank < 1 || greeting.rank >= place.count ||
      sockets[greeting.rank]) {
    fail_input(
        "a process came as rank {} of {}, but this run has {} ranks, one of each number; give all "
        "the same count and each a number of its own",
        greeting.rank, greeting.count, place.count);
  }
  if (caller.send(&kWelcome, sizeof(kWelcome))) sockets[greeting.rank] = std::move(caller);
}

std::vector<Socket> wait_for_ranks(Placement place, Socket listener, Moment deadline) {
  if (place.address.host.empty()) place.address.host = own_host_name();
  if (!listener) listener = listen_when_known(place, deadline);
  place.address.port = listener.port();
  const bool by_folder = place.meeting == Placement::Meeting::folder;
  if (by_folder) {
    place.key = std::random_device()();
    make_folder(place.folder);
    write_file(address_file(place), fmt::format("{} {}\n", place.address.text(), place.key));
  }

  std::vector<Socket> sockets(place.count);
  std::vector<Socket> callers;
  Moment time_to_speak = Clock::now() + kSilentWait;
  while (!missing_ranks(sockets).empty() && Clock::now() < deadline) {
    std::this_thread::sleep_for(kPause);
    if (Clock::now() > time_to_speak) {
      time_to_speak = Moment::max();
      note(
          "of {} ranks, still waiting for {} at {}. If this process should train alone, a "
          "launcher's variables have misled it: unset RANK and SLURM_STEP_NUM_TASKS",
          place.count, missing_ranks(sockets), place.address.text());
    }
    if (callers.size() > kMostStrangers) callers.erase(callers.begin());
    if (Socket caller = listener.accept()) callers.push_back(std::move(caller));
    for (Socket& caller : callers) {
      if (caller.has_received(sizeof(Greeting))) admit(std::move(caller), place, sockets);
    }
    std::erase_if(callers, [](const Socket& caller) { return !caller; });
  }
  if (by_folder) remove_file(address_file(place));
  if (const std::string missing = missing_ranks(sockets); !missing.empty()) {
    fail_run("of {} ranks, {} did not come to {}", place.count, missing, place.address.text());
  }
  return sockets;
}

// The file may be an earlier run's, so it is read again on each try.
void read_address_file(Placement& place) {
  std::istringstream words(read_file(address_file(place), 4096));
  std::string address;
  words >> address >> place.key;
  place.address = Address::parse(address);
}

Socket greet_rank_zero(const Placement& place, Moment deadline) {
  Socket socket = Socket::connect(place.address, deadline);
  const Greeting greeting{kHello, place.key, place.rank, place.count};
  uint64_t answer = 0;
  if (socket.send(&greeting, sizeof(greeting))) {
    while (!socket.has_received(sizeof(answer)) && Clock::now() < deadline) {
      std::this_thread::sleep_for(kPause);
    }
    if (socket.has_received(sizeof(answer))) socket.receive(&answer, sizeof(answer));
  }
  if (answer != kWelcome) fail_run("what listens there is not this run's rank 0");
  return socket;
}

Socket find_rank_zero(Placement place, Moment deadline) {
  const bool by_folder = place.meeting == Placement::Meeting::folder;
  while (true) {
    try {
      if (by_folder) read_address_file(place);
      return greet_rank_zero(place, deadline);
    } catch (const std::runtime_error& error) {
      std::this_thread::sleep_for(5 * kPause);
      if (Clock::now() < deadline) continue;
      fail_run("rank 0 was not found at {} ({})",
               by_folder ? address_file(place) : place.address.text(), error.what());
    }
  }
}

}  // namespace

std::vector<Socket> meet(const Placement& place, Socket listener, double seconds) {
  const Moment deadline = Clock::now() + std::chrono::seconds(static_cast<int64_t>(seconds));
  try {
    if (place.rank == 0) return wait_for_ranks(place, std::move(listener), deadline);
    std::vector<Socket> sockets;
    sockets.push_back(find_rank_zero(place, deadline));
    return sockets;
  } catch (const RunError& error) {
    if (Clock::now() < deadline) throw;
    fail_run(
        "gave up after {} s: {}. Check that every rank has started and can reach that address, or "
        "raise STOKER_RANK_TIMEOUT",
        seconds, error.what());
  }
}

}  // namespace stoker
