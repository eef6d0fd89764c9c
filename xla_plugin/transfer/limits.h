#ifndef XLA_PLUGIN_TRANSFER_LIMITS_H_
#define XLA_PLUGIN_TRANSFER_LIMITS_H_

#include <chrono>
#include <cstddef>

namespace pocketpod::transfer {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

// The transport's size limits and timeouts. docs/transfer.md lists them.
struct Limits {
  // These limit one frame from an authenticated peer, and the requests of all waiting pulls.
  size_t frame_bytes = size_t{64} << 20;
  size_t waiting_bytes = size_t{256} << 20;
  size_t offers = 65'536;
  size_t waiting_pulls = 65'536;
  size_t connections = 512;
  // The number of finished offers that are remembered, so that a late pull is refused at once.
  size_t remembered_uuids = 65'536;

  Duration handshake = std::chrono::seconds(10);
  // A pull without a timeout warns if it has found no offer after `warning`, and fails after
  // `idle_timeout` without progress.
  Duration warning = std::chrono::seconds(30);
  Duration idle_timeout = std::chrono::minutes(10);
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_LIMITS_H_
