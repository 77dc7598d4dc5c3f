#include "ranks/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>

#include "core/error.h"

namespace stoker {
namespace {

constexpr int32_t kMostPort = 65535;

std::shared_ptr<addrinfo> resolve(const Address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int status = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    fail_run("cannot look up '{}': {}", address.host, gai_strerror(status));
  }
  // Hosts may order a name's addresses differently, so all take IPv4 where there is a choice.
  const std::shared_ptr<addrinfo> list(found, freeaddrinfo);
  for (addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return {list, entry};
  }
  return list;
}

int open_socket(const addrinfo& where) {
  return socket(where.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

void switch_on(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof(on));
}

bool is_ready(int socket, int16_t event, int64_t wait_ms = 0) {
  pollfd request{socket, event, 0};
  return poll(&request, 1, static_cast<int>(std::clamp<int64_t>(wait_ms, 0, INT32_MAX))) > 0;
}

template <typename Move>
bool move_all(int64_t bytes, const Move& move_from) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t moved = move_from(done);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(moved, 0);
  }
  return true;
}

}  // namespace

Address Address::parse(const std::string& text) {
  Address address;
  if (const size_t colon = text.rfind(':'); colon != std::string::npos) {
    address.host = text.substr(0, colon);
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data() + colon + 1, end, address.port).ptr != end) address.port = 0;
  }
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
  }
  if (address.host.empty() || address.port < 1 || address.port > kMostPort) {
    fail_input("the rendezvous '{}' should be the first host's HOST:PORT, such as node1:29600",
               text);
  }
  return address;
}

std::string Address::text() const {
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return fmt::format("{}:{}", is_ipv6 ? "[" + host + "]" : host, port);
}

bool Address::is_known() const {
  try {
    return resolve(*this) != nullptr;
  } catch (const RunError&) {
    return false;
  }
}

bool Address::is_own_name_for_loopback() const {
  const bool is_number = inet_addr(host.c_str()) != INADDR_NONE;
  if (is_number || host.find("localhost") != std::string::npos) return false;
  const std::shared_ptr<addrinfo> where = resolve(*this);
  if (where->ai_family != AF_INET) return false;
  const in_addr number = reinterpret_cast<const sockaddr_in*>(where->ai_addr)->sin_addr;
  return ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

Socket::Socket(int number) : descriptor_(number) {
  if (number >= 0) switch_on(number, IPPROTO_TCP, TCP_NODELAY);
}

Socket Socket::listen(const Address& address) {
  const std::shared_ptr<addrinfo> where = resolve(address);
  const int number = open_socket(*where);
  Socket listener(number);
  switch_on(number, SOL_SOCKET, SO_REUSEADDR);
  if (bind(number, where->ai_addr, where->ai_addrlen) != 0 || ::listen(number, SOMAXCONN) != 0) {
    fail_run(
        "rank 0 cannot listen on {}: {}. The rendezvous needs an address of rank 0's own host, and "
        "a free port",
        address.text(), std::strerror(errno));
  }
  return listener;
}

Socket Socket::connect(const Address& address, Moment deadline) {
  const std::shared_ptr<addrinfo> where = resolve(address);
  const int number = open_socket(*where);
  Socket connection(number);
  int error = ::connect(number, where->ai_addr, where->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    const auto left = deadline - std::chrono::steady_clock::now();
    socklen_t size = sizeof(error);
    error = ETIMEDOUT;
    if (is_ready(number, POLLOUT, left / std::chrono::milliseconds(1))) {
      getsockopt(number, SOL_SOCKET, SO_ERROR, &error, &size);
    }
  }
  if (error != 0) fail_run("{}", std::strerror(error));
  fcntl(number, F_SETFL, fcntl(number, F_GETFL) & ~O_NONBLOCK);
  return connection;
}

int32_t Socket::port() const {
  sockaddr_in6 own{};  // IPv4 keeps its port in the same place
  socklen_t size = sizeof(own);
  getsockname(descriptor_.number(), reinterpret_cast<sockaddr*>(&own), &size);
  return ntohs(own.sin6_port);
}

Socket Socket::accept() const {
  return Socket(accept4(descriptor_.number(), nullptr, nullptr, SOCK_CLOEXEC));
}

bool Socket::send(const void* data, int64_t bytes) const {
  return move_all(bytes, [&](int64_t done) {
    return ::send(descriptor_.number(), static_cast<const char*>(data) + done, bytes - done,
                  MSG_NOSIGNAL);
  });
}

bool Socket::receive(void* data, int64_t bytes) const {
  return move_all(bytes, [&](int64_t done) {
    return recv(descriptor_.number(), static_cast<char*>(data) + done, bytes - done, 0);
  });
}

bool Socket::has_received(int64_t bytes) const {
  int waiting = 0;
  ioctl(descriptor_.number(), FIONREAD, &waiting);
  return waiting >= bytes || hung_up();
}

bool Socket::hung_up() const { return is_ready(descriptor_.number(), POLLRDHUP); }

}  // namespace stoker
