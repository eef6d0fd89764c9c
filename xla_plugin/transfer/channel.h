#ifndef XLA_PLUGIN_TRANSFER_CHANNEL_H_
#define XLA_PLUGIN_TRANSFER_CHANNEL_H_

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "xla_plugin/transfer/session.h"
#include "xla_plugin/transfer/socket.h"
#include "xla_plugin/transfer/wire.h"

namespace pocketpod::transfer {

// A control connection. Any thread sends without ever waiting, and one thread receives.
class Channel {
 public:
  // A server stops reading from a peer that leaves its answers unread. A client must keep reading,
  // or the two could deadlock.
  enum class Side : uint8_t { kClient, kServer };

  Channel(Session session, Side side, size_t max_frame_bytes)
      : session_(std::move(session)), side_(side), parser_(max_frame_bytes, &session_.incoming) {}

  const Socket& socket() const { return *session_.socket; }

  // Sends what the socket takes at once. The receiving thread sends the rest, and sees any failure.
  void Send(std::string_view frame);

  // Sends `frame` with the next one, or within 10 ms. That spares the peer a wake-up, which is much
  // of a small transfer's time. Only the receiving thread may call this.
  void SendSoon(std::string_view frame);
  void SendHeldBack();

  // Returns the next frame, or nothing at the deadline or after Wake. Throws once disconnected.
  std::optional<Frame> Receive(Deadline deadline = kNever);
  void Wake() const { wakeup_.Signal(); }

 private:
  // Writes what it can. Returns how many bytes are left, and when to call it again.
  std::pair<size_t, Deadline> Flush();
  void Write(std::string_view tagged);  // Requires the lock.

  Session session_;  // The lock guards its outgoing half, so frames leave in their tags' order.
  Side side_;
  WakeupFd wakeup_;
  FrameParser parser_;
  std::array<char, size_t{1} << 16> incoming_ = {};

  std::mutex mutex_;
  std::string unsent_;
  size_t sent_ = 0;  // The number of bytes at the start of `unsent_` that have been sent.
  std::string held_back_;
  Deadline held_until_ = kNever;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_CHANNEL_H_
