#ifndef XLA_PLUGIN_TRANSFER_SERVER_H_
#define XLA_PLUGIN_TRANSFER_SERVER_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "xla_plugin/transfer/handshake.h"
#include "xla_plugin/transfer/limits.h"
#include "xla_plugin/transfer/offer_table.h"
#include "xla_plugin/transfer/socket.h"

namespace pocketpod::transfer {

// Serves offers to peers that have the secret, with a thread for each connection.
class Server {
 public:
  struct Options {
    Endpoint endpoint;
    Secret secret;
    // Whether to also listen on a Unix socket, which is faster than TCP within this machine.
    bool local = true;
    Limits limits = {};
  };

  // Starts listening. A typed secret makes this take a moment, since it has to be stretched.
  explicit Server(Options options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { Close(); }

  uint16_t port() const { return port_; }
  OfferTable& offers() const { return *offers_; }

  // Drops the offers and the connections, and returns when all threads have ended.
  void Close();

 private:
  struct Connection {
    std::shared_ptr<const Socket> socket;
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  void Listen();
  void Accept(const Socket& listener, std::list<Connection>& connections);
  void ServeConnection(const std::shared_ptr<const Socket>& socket);
  void ServeControl(Session session);
  void ServeStream(Session& session);

  const Options options_;
  const ServerKey key_;
  const std::shared_ptr<OfferTable> offers_;
  std::vector<Socket> listeners_;
  uint16_t port_ = 0;
  uint64_t local_socket_ = 0;
  std::atomic<bool> is_closed_ = false;
  std::once_flag close_once_;
  std::jthread thread_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SERVER_H_
