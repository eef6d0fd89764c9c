#ifndef XLA_PLUGIN_TRANSFER_LIMITS_H_
#define XLA_PLUGIN_TRANSFER_LIMITS_H_

#include <chrono>
#include <cstddef>

namespace pocketpod::transfer {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

// docs/transfer.md states these.
struct Limits {
  // Of a frame from a peer that has shown the secret, and of all its pulls that are waiting.
  size_t frame_bytes = size_t{64} << 20;
  size_t waiting_bytes = size_t{256} << 20;
  size_t offers = 65'536;
  size_t waiting_pulls = 65'536;
  size_t connections = 512;
  // How many uuids whose offers are gone still get an answer at once.
  size_t remembered_uuids = 65'536;

  Duration handshake = std::chrono::seconds(10);
  // For a pull without a timeout: until it warns that it has no offer, and until it fails for
  // lack of any news.
  Duration warning = std::chrono::seconds(30);
  Duration idle_timeout = std::chrono::minutes(10);
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_LIMITS_H_
