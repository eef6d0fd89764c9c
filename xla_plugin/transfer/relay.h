#ifndef XLA_PLUGIN_TRANSFER_RELAY_H_
#define XLA_PLUGIN_TRANSFER_RELAY_H_

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <thread>
#include <utility>

#include "xla_plugin/transfer/socket.h"

namespace pocketpod::transfer {

// This test helper passes connections on to a port of loopback, and flips one bit on the way.
class Relay {
 public:
  struct Flip {
    size_t connection = 0;  // Connections are numbered in the order of their arrival.
    bool toward_server = true;
    size_t byte = 0;
  };

  Relay(uint16_t server_port, std::optional<Flip> flip)
      : flip_(flip), thread_([this, server_port] { Catch([&] { Accept(server_port); }); }) {}
  ~Relay() {
    is_ending_ = true;
    listener_.Shutdown();
    thread_.join();
    for (const Socket& socket : sockets_) socket.Shutdown();
  }

  uint16_t port() const { return listener_.port(); }

 private:
  void Accept(uint16_t server_port) {
    for (size_t connection = 0; !is_ending_;) {
      listener_.Await(POLLIN, nullptr);
      std::optional<Socket> accepted = listener_.TryAccept();
      if (!accepted) continue;
      const Socket& client = sockets_.emplace_back(*std::move(accepted));
      const Socket& server =
          sockets_.emplace_back(Socket::Dial({"127.0.0.1", server_port}, nullptr));
      for (const bool toward_server : {true, false}) {
        const bool flips =
            flip_ && flip_->connection == connection && flip_->toward_server == toward_server;
        pumps_.emplace_back(Pump, toward_server ? &client : &server,
                            toward_server ? &server : &client, flips ? flip_->byte : SIZE_MAX);
      }
      ++connection;
    }
  }

  static void Pump(const Socket* from, const Socket* to, size_t flipped) {
    Catch([&] {
      std::array<char, size_t{1} << 16> bytes = {};
      for (size_t passed = 0;;) {
        from->Await(POLLIN, nullptr);
        iovec part = {bytes.data(), bytes.size()};
        const size_t count = from->TryRead({&part, 1});
        if (flipped >= passed && flipped - passed < count) bytes[flipped - passed] ^= 1;
        passed += count;
        to->Write({bytes.data(), count}, nullptr);
      }
    });
    shutdown(to->fd(), SHUT_WR);
  }

  const std::optional<Flip> flip_;
  const Socket listener_ = Socket::Listen({"127.0.0.1"});
  std::atomic<bool> is_ending_ = false;
  std::list<Socket> sockets_;
  std::list<std::jthread> pumps_;
  std::jthread thread_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_RELAY_H_
