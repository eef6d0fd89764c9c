// The messages between the hosts of a job. docs/transfer-protocol.md describes them.

#ifndef XLA_PLUGIN_HOSTS_MESSAGES_H_
#define XLA_PLUGIN_HOSTS_MESSAGES_H_

#include <cstdint>
#include <string>
#include <tuple>

#include "xla_plugin/transfer/wire.h"

namespace pocketpod::hosts {

using transfer::Type;

// The first message from the host that dialled.
struct Joined {
  static constexpr Type kType = Type::kJoined;
  int32_t host = 0;
  static auto Fields(auto& m) { return std::tie(m.host); }
};

// The sender has reached its next rendezvous with the receiver.
struct Arrived {
  static constexpr Type kType = Type::kArrived;
  std::string fingerprint;
  std::string description;
  uint8_t code = 0;
  std::string error;
  static auto Fields(auto& m) { return std::tie(m.fingerprint, m.description, m.code, m.error); }
};

// The sender joins no further rendezvous, and has sent the receiver this many transfers in all.
struct Leaving {
  static constexpr Type kType = Type::kLeaving;
  uint64_t transfer_count = 0;
  static auto Fields(auto& m) { return std::tie(m.transfer_count); }
};

// The sender needs nothing more, and may end the connection once it has heard this from all.
struct Left {
  static constexpr Type kType = Type::kLeft;
  static auto Fields(auto& /*m*/) { return std::tie(); }
};

// The sender has aborted the job, for this cause.
struct Broken {
  static constexpr Type kType = Type::kBroken;
  uint8_t code = 0;
  std::string cause;
  static auto Fields(auto& m) { return std::tie(m.code, m.cause); }
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_MESSAGES_H_
