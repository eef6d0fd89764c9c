#ifndef XLA_PLUGIN_HOSTS_CONTROL_CONNECTIONS_H_
#define XLA_PLUGIN_HOSTS_CONTROL_CONNECTIONS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "xla_plugin/transfer/channel.h"
#include "xla_plugin/transfer/handshake.h"
#include "xla_plugin/transfer/socket.h"

namespace pocketpod::hosts {

// Keeps a control connection to every other host. A host that dies closes its connections, so the
// others notice without a heartbeat.
class ControlConnections {
 public:
  // The callbacks for each host run in order, on a thread dedicated to that host.
  struct Listener {
    std::function<void(int host, const transfer::Frame&)> on_frame;
    std::function<void(int host, const Status& cause)> on_end;
  };

  // Listens on `ip`.
  ControlConnections(const std::string& ip, const transfer::Key& key);
  ~ControlConnections() { Close(); }

  uint16_t port() const { return port_; }

  // Returns when all hosts, which are at `endpoints`, have called this. Throws if one cannot be
  // reached.
  void Connect(int self, std::span<const transfer::Endpoint> endpoints, const Listener& listener);

  // Sends `frame` to `host` without blocking.
  void Send(int host, std::string_view frame) const;

  // Closes the connections, and returns when the listener's callbacks have ended.
  void Close();

 private:
  struct Connection {
    std::unique_ptr<transfer::Channel> channel;
    std::jthread thread;
  };

  void Add(int host, transfer::Session session);
  void AcceptOne(int self, const transfer::ServerKey& own,
                 const transfer::CancellationCheck& check_cancelled);

  const transfer::Key key_;
  const transfer::Socket listening_;
  const uint16_t port_;
  std::vector<Connection> connections_;
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_CONTROL_CONNECTIONS_H_
