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
  // A server does not listen to a peer that leaves its answers unread. Its client must, or the two
  // could wait for each other.
  enum class Side : uint8_t { kClient, kServer };

  Channel(Session session, Side side, size_t max_frame_bytes)
      : session_(std::move(session)), side_(side), parser_(max_frame_bytes, &session_.incoming) {}

  const Socket& socket() const { return *session_.socket; }

  // What the socket does not take at once is left to the receiver, and so is any failure.
  void Send(std::string_view frame);

  // For the receiver: sends `frame` with the next one, or within 10 ms. That spares the peer
  // a wake-up, which is much of a small transfer's time.
  void SendSoon(std::string_view frame);
  void SendHeldBack();

  // Nothing at the deadline, or after Wake. Throws when the connection has ended.
  std::optional<Frame> Receive(Deadline deadline = kNever);
  void Wake() const { wakeup_.Signal(); }

 private:
  // Writes what it can. Gives how much is left, and when to call it again.
  std::pair<size_t, Deadline> Flush();
  void Write(std::string_view tagged);  // Needs the lock.

  Session session_;  // The lock guards its outgoing half, so frames leave in their tags' order.
  Side side_;
  WakeupFd wakeup_;
  FrameParser parser_;
  std::array<char, size_t{1} << 16> incoming_ = {};

  std::mutex mutex_;
  std::string unsent_;
  size_t sent_ = 0;  // From the start of `unsent_`.
  std::string held_back_;
  Deadline held_until_ = kNever;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_CHANNEL_H_
