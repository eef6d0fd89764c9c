// Sockets whose waits can all be cancelled. All failures are thrown as Errors.

#ifndef XLA_PLUGIN_TRANSFER_SOCKET_H_
#define XLA_PLUGIN_TRANSFER_SOCKET_H_

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "xla_plugin/base/status.h"
#include "xla_plugin/transfer/limits.h"

namespace pocketpod::transfer {

// A wait calls this every few milliseconds, and it throws to end the wait. A wait without one ends
// only when its socket is shut down.
using CancellationCheck = std::function<void()>;

// Returns an Error for the `errno` that `call` has just set.
Error SystemError(std::string_view call);

// Returns the timeout argument for `poll`.
int MillisecondsUntil(Deadline deadline);

// Starts a thread that leaves signals to the user's threads, and that SIGPIPE does not kill.
std::jthread StartThread(std::function<void()> work);

class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int fd() const { return fd_; }

 private:
  int fd_;
};

// An eventfd that wakes another thread from its `poll`.
class WakeupFd {
 public:
  WakeupFd();

  int fd() const { return descriptor_.fd(); }
  void Signal() const;
  void Clear() const;

 private:
  Descriptor descriptor_;
};

struct Endpoint {
  // A numeric IP address. If it is empty, the endpoint is the Unix socket named by `local_socket`.
  std::string host;
  uint16_t port = 0;
  uint64_t local_socket = 0;
};

class Socket {
 public:
  static Socket Listen(const Endpoint& endpoint);
  static Socket Dial(const Endpoint& endpoint, const CancellationCheck& check_cancelled);

  int fd() const { return descriptor_.fd(); }
  bool is_local() const { return is_local_; }
  uint16_t port() const;
  // Returns the effective user that a local socket's other end had when it connected or listened.
  uid_t peer_user() const;

  // Returns the next connection, or nothing if none is waiting.
  std::optional<Socket> TryAccept() const;

  // These move what they can without blocking, and return the count. TryRead throws at end of file.
  size_t TryRead(std::span<iovec> parts) const;
  size_t TryWrite(std::string_view bytes) const;

  // Waits for any of `events`, which are as for `poll`.
  void Await(int16_t events, const CancellationCheck& check_cancelled) const;
  // Fills `parts`, and calls `progress` whenever some bytes have arrived.
  void Read(std::span<iovec> parts, const CancellationCheck& check_cancelled,
            const std::function<void()>& progress = nullptr) const;
  void Write(std::string_view bytes, const CancellationCheck& check_cancelled) const;

  // Fails all reads and writes, also those that other threads are waiting in.
  void Shutdown() const;

 private:
  Socket(int fd, bool is_local);

  Descriptor descriptor_;
  bool is_local_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SOCKET_H_
