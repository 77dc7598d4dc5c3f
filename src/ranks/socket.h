#pragma once

#include <optional>
#include <string>

#include "backend/collective.h"
#include "core/files.h"

namespace stoker {

struct Address {
  std::string host;  // a name or a number
  int32_t port = 0;

  // From HOST:PORT or [IPV6]:PORT. Throws InputError.
  static Address parse(const std::string& text);
  std::string text() const;
  bool is_known() const;  // whether the host can be looked up

  // Whether it is a host's name that leads to loopback here, and so to another address elsewhere.
  // Debian gives a host's own name the address 127.0.1.1.
  bool is_own_name_for_loopback() const;
};

inline constexpr const char* kLoopback = "127.0.0.1";

// A TCP connection, or a listener for them.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int number);

  // On that one address; port 0 takes any free one. Throws RunError.
  static Socket listen(const Address& address);
  // Throws RunError when no connection has come about by the deadline.
  static Socket connect(const Address& address, Moment deadline);

  explicit operator bool() const { return descriptor_.number() >= 0; }
  int32_t port() const;

  // Nothing when no connection is waiting.
  Socket accept() const;

  // Both wait for every byte, and give false when the other end has gone.
  bool send(const void* data, int64_t bytes) const;
  bool receive(void* data, int64_t bytes) const;

  // Whether receive() would not wait.
  bool has_received(int64_t bytes) const;
  bool hung_up() const;

 private:
  Descriptor descriptor_;
};

}  // namespace stoker
