#ifndef XLA_PLUGIN_TRANSFER_SESSION_H_
#define XLA_PLUGIN_TRANSFER_SESSION_H_

#include <memory>
#include <string_view>

#include "xla_plugin/transfer/crypto.h"
#include "xla_plugin/transfer/socket.h"
#include "xla_plugin/transfer/wire.h"

namespace pocketpod::transfer {

// Reads one small frame, and not a byte beyond it. Only the handshake has no `authenticator`.
Frame ReadFrame(const Socket& socket, Authenticator* authenticator,
                const CancellationCheck& check_cancelled);

// A connection whose handshake has succeeded, so that all of its frames carry tags. One thread uses
// it at a time. A Channel takes over a session that several threads send on.
struct Session {
  void Write(std::string_view frame, const CancellationCheck& check_cancelled);
  Frame Read(const CancellationCheck& check_cancelled) {
    return ReadFrame(*socket, &incoming, check_cancelled);
  }

  // Tells the peer why the connection ends, if that can be done without blocking.
  void TrySendFailure(const Status& error);

  std::shared_ptr<const Socket> socket;
  Authenticator outgoing;
  Authenticator incoming;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SESSION_H_
