// Two ends of a connection show each other that they have the same key, without sending it.

#ifndef XLA_PLUGIN_TRANSFER_HANDSHAKE_H_
#define XLA_PLUGIN_TRANSFER_HANDSHAKE_H_

#include <array>
#include <cstdint>
#include <string_view>

#include "xla_plugin/transfer/socket.h"
#include "xla_plugin/transfer/wire.h"

namespace pocketpod::transfer {

using Key = std::array<uint64_t, 2>;

// SipHash-2-4, a keyed hash that cannot be forged.
uint64_t Sign(const Key& key, std::string_view bytes);

// From the system's generator, and never zero.
uint64_t RandomNumber();

// Reads one small frame, and not a byte beyond it.
Frame ReadFrame(const Socket& socket, const Patience& patience);

// The server's side. Gives whether the client wants a stream and not a control connection.
bool Admit(const Socket& socket, const Key& key, uint64_t local_socket, const Patience& patience);

// The client's side. Gives the server's `local_socket`.
uint64_t Introduce(const Socket& socket, const Key& key, bool is_stream, const Patience& patience);

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_HANDSHAKE_H_
