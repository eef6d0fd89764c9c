#include "xla_plugin/transfer/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <system_error>

namespace pocketpod::transfer {
namespace {

constexpr int kPollMilliseconds = 20;
constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Address {
  explicit Address(const Endpoint& endpoint) {
    if (endpoint.host.empty()) {
      // A name that starts with a zero byte is abstract: it lives only as long as its socket.
      const std::string name = StrCat('\0', "pocketpod-transfer-", std::hex, endpoint.local_socket);
      auto& local = reinterpret_cast<sockaddr_un&>(storage);
      local.sun_family = AF_UNIX;
      size = offsetof(sockaddr_un, sun_path) + name.copy(local.sun_path, name.size());
      return;
    }
    addrinfo hints = {};
    hints.ai_flags = AI_NUMERICHOST;
    addrinfo* found = nullptr;
    if (getaddrinfo(endpoint.host.c_str(), StrCat(endpoint.port).c_str(), &hints, &found) != 0) {
      throw Error(Code::kInvalidArgument, Quote(endpoint.host), " is not an IP address.");
    }
    size = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, size);
    freeaddrinfo(found);
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage = {};
  socklen_t size = 0;
};

// Sets a socket option. None of them is essential, so failures are ignored.
void Set(int fd, int level, int option, int value) {
  setsockopt(fd, level, option, &value, sizeof(value));
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Error SystemError(std::string_view call) {
  return Error(Code::kUnavailable, call, ": ", std::system_category().message(errno), ".");
}

int MillisecondsUntil(Deadline deadline) {
  if (deadline == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
}

std::jthread StartThread(std::function<void()> work) {
  return std::jthread([work = std::move(work)] {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int signal : {SIGALRM, SIGCHLD, SIGINT, SIGPIPE, SIGTERM})
      sigaddset(&signals, signal);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    work();
  });
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

WakeupFd::WakeupFd() : descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (fd() < 0) throw SystemError("Cannot open a file descriptor");
}

void WakeupFd::Signal() const { eventfd_write(fd(), 1); }

void WakeupFd::Clear() const {
  eventfd_t signals = 0;
  eventfd_read(fd(), &signals);
}

Socket::Socket(int fd, bool is_local) : descriptor_(fd), is_local_(is_local) {
  if (fd < 0) throw SystemError("Cannot open a socket");
  if (is_local) {
    Set(fd, SOL_SOCKET, SO_SNDBUF, 2 << 20);
    return;
  }
  Set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // A machine that vanishes is noticed within a minute.
  Set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  Set(fd, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  Set(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  Set(fd, IPPROTO_TCP, TCP_KEEPCNT, 8);
}

Socket Socket::Listen(const Endpoint& endpoint) {
  const Address address(endpoint);
  Socket listener(socket(address.storage.ss_family, SOCK_STREAM | kFlags, 0),
                  endpoint.host.empty());
  Set(listener.fd(), SOL_SOCKET, SO_REUSEADDR, 1);
  Set(listener.fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.fd(), address.get(), address.size) != 0 ||
      listen(listener.fd(), SOMAXCONN) != 0) {
    throw SystemError("Cannot listen");
  }
  return listener;
}

Socket Socket::Dial(const Endpoint& endpoint, const CancellationCheck& check_cancelled) {
  const Address address(endpoint);
  Socket dialer(socket(address.storage.ss_family, SOCK_STREAM | kFlags, 0), endpoint.host.empty());
  int error = connect(dialer.fd(), address.get(), address.size) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    dialer.Await(POLLOUT, check_cancelled);
    socklen_t size = sizeof(error);
    getsockopt(dialer.fd(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  errno = error;
  if (error != 0) throw SystemError("Cannot connect");
  return dialer;
}

uint16_t Socket::port() const {
  sockaddr_in6 address = {};  // IPv4 has its port in the same place.
  socklen_t size = sizeof(address);
  getsockname(fd(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

uid_t Socket::peer_user() const {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    throw SystemError("Cannot find the peer's user");
  }
  return peer.uid;
}

std::optional<Socket> Socket::TryAccept() const {
  const int accepted = accept4(fd(), nullptr, nullptr, kFlags);
  if (accepted < 0 && (WouldBlock() || errno == ECONNABORTED)) return std::nullopt;
  return Socket(accepted, is_local_);
}

size_t Socket::TryRead(std::span<iovec> parts) const {
  const ssize_t count =
      readv(fd(), parts.data(), static_cast<int>(std::min<size_t>(parts.size(), IOV_MAX)));
  if (count > 0) return count;
  if (count == 0) throw Error(Code::kUnavailable, "The peer has closed the connection, or died.");
  if (WouldBlock()) return 0;
  throw SystemError("The connection to the peer is lost");
}

size_t Socket::TryWrite(std::string_view bytes) const {
  const ssize_t count = send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return count;
  if (WouldBlock()) return 0;
  throw SystemError("The connection to the peer is lost");
}

void Socket::Await(int16_t events, const CancellationCheck& check_cancelled) const {
  pollfd watched = {fd(), events, 0};
  do {
    if (check_cancelled) check_cancelled();
  } while (poll(&watched, 1, check_cancelled ? kPollMilliseconds : -1) <= 0);
}

void Socket::Read(std::span<iovec> parts, const CancellationCheck& check_cancelled,
                  const std::function<void()>& progress) const {
  for (size_t count = 0;;) {
    for (; !parts.empty() && count >= parts[0].iov_len; parts = parts.subspan(1)) {
      count -= parts[0].iov_len;
    }
    if (parts.empty()) return;
    parts[0] = {static_cast<char*>(parts[0].iov_base) + count, parts[0].iov_len - count};
    count = TryRead(parts);
    if (count == 0) Await(POLLIN, check_cancelled);
    if (count > 0 && progress) progress();
  }
}

void Socket::Write(std::string_view bytes, const CancellationCheck& check_cancelled) const {
  while (!bytes.empty()) {
    bytes.remove_prefix(TryWrite(bytes));
    if (!bytes.empty()) Await(POLLOUT, check_cancelled);
  }
}

void Socket::Shutdown() const { shutdown(fd(), SHUT_RDWR); }

}  // namespace pocketpod::transfer
