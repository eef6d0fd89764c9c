#ifndef XLA_PLUGIN_TRANSFER_SECRET_H_
#define XLA_PLUGIN_TRANSFER_SECRET_H_

#include <memory>
#include <string>
#include <string_view>

#include "xla_plugin/transfer/crypto.h"
#include "xla_plugin/transfer/socket.h"

namespace pocketpod::transfer {

// The secret that a server and its peers share. Each server draws a salt, which turns the secret
// into that server's key. All methods are thread-safe, and copies share the stretched keys.
class Secret {
 public:
  // Nobody can guess a random secret, so it is only hashed. A typed one is stretched. The holder
  // says which it is, and never the peer, which could otherwise ask for the cheaper kind.
  static Secret Random(std::string bytes);
  static Secret Typed(std::string bytes);

  // Returns a secret that is good for one `purpose` only, out of a random key that has several.
  static Secret For(std::string_view purpose, const Key& key);

  // Returns the key for `salt`. A typed secret is stretched once for each salt, and for one salt at
  // a time, which bounds the memory used. `check_cancelled` is polled while another thread does so.
  Key KeyFor(const Salt& salt, const CancellationCheck& check_cancelled = nullptr) const;

 private:
  class StretchedKeys;

  Secret(std::string bytes, std::shared_ptr<StretchedKeys> stretched);

  std::string bytes_;
  std::shared_ptr<StretchedKeys> stretched_;  // Null for a random secret.
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SECRET_H_
