#ifndef XLA_PLUGIN_HOSTS_CROSS_HOST_TRANSFER_MANAGER_H_
#define XLA_PLUGIN_HOSTS_CROSS_HOST_TRANSFER_MANAGER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/hosts.h"
#include "xla_plugin/transfer/peer.h"
#include "xla_plugin/transfer/server.h"

namespace pocketpod::hosts {

// Moves arrays between hosts: the sender offers each batch, and the receiver pulls it. All methods
// are thread-safe.
class CrossHostTransferManager {
 public:
  // A transfer that has been asked for and has not arrived.
  struct Expected {
    int host;
    uint64_t number;  // Its sequence number among the transfers from that host.
    transfer::Deadline since;
    std::shared_ptr<Event> arrived;
  };

  // Listens on `ip`.
  CrossHostTransferManager(int self, int hosts, const std::string& ip, const transfer::Key& key);

  uint16_t port() const { return server_.port(); }

  // Must be called before any transfer. A host is dialled only on the first Receive from it.
  void SetEndpoints(std::vector<transfer::Endpoint> endpoints);

  void Send(const CrossHostTransfer& spec, std::span<const ShardRef> shards);
  std::vector<ShardRef> Receive(const CrossHostTransfer& spec);

  uint64_t sent_to(int host) const;
  std::vector<Expected> expected() const;

  // Fails the expected transfers, and returns when all threads have ended.
  void Close();

 private:
  struct Partner {
    transfer::Endpoint endpoint;
    uint64_t sent = 0;
    uint64_t received = 0;
    std::shared_ptr<transfer::Peer> peer;
  };

  const int self_;
  const transfer::Key key_;
  const std::shared_ptr<Allocator> allocator_ = std::make_shared<Allocator>();
  mutable std::mutex mutex_;
  std::map<std::pair<int, uint64_t>, Expected> expected_;
  std::vector<Partner> partners_;
  transfer::Server server_;
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_CROSS_HOST_TRANSFER_MANAGER_H_
