// Two ends of a connection show each other that they have the same key, without sending it, and
// agree on fresh keys for the frames that follow. docs/transfer-protocol.md has the details.

#ifndef XLA_PLUGIN_TRANSFER_HANDSHAKE_H_
#define XLA_PLUGIN_TRANSFER_HANDSHAKE_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "xla_plugin/transfer/crypto.h"
#include "xla_plugin/transfer/secret.h"
#include "xla_plugin/transfer/session.h"
#include "xla_plugin/transfer/socket.h"

namespace pocketpod::transfer {

// A server makes this once, so no client can make it stretch its secret.
struct ServerKey {
  explicit ServerKey(const Secret& secret) : salt(RandomSalt()), key(secret.KeyFor(salt)) {}

  Salt salt;
  Key key;
};

struct Handshake {
  Session session;
  // Whether the client wants a data stream instead of a control connection.
  bool is_stream;
  // The name of the server's socket for processes of its own machine, or zero.
  uint64_t local_socket;
};

// Runs the server's side of the handshake. On failure, it tells the client why before it throws.
Handshake ServerHandshake(std::shared_ptr<const Socket> socket, const ServerKey& own,
                          uint64_t local_socket, const CancellationCheck& check_cancelled);

// Tells a client why it gets no session, if that can be done without blocking.
void RejectConnection(const Socket& socket, const Status& error);

// Runs the client's side of the handshake. Calls `key_for` at most once, with the server's salt.
Handshake ClientHandshake(Socket socket, const std::function<Key(const Salt&)>& key_for,
                          bool is_stream, const CancellationCheck& check_cancelled);

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_HANDSHAKE_H_
