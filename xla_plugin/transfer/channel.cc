#include "xla_plugin/transfer/channel.h"

#include <poll.h>

#include <algorithm>

namespace pocketpod::transfer {
namespace {

constexpr size_t kMaxUnsentBytes = size_t{16} << 20;

}  // namespace

void Channel::Send(std::string_view frame) {
  const std::scoped_lock lock(mutex_);
  Write(WithTags(frame, session_.outgoing));
}

void Channel::SendSoon(std::string_view frame) {
  const std::scoped_lock lock(mutex_);
  if (held_back_.empty()) held_until_ = Clock::now() + std::chrono::milliseconds(10);
  held_back_ += WithTags(frame, session_.outgoing);
}

void Channel::SendHeldBack() {
  const std::scoped_lock lock(mutex_);
  Write("");
}

void Channel::Write(std::string_view tagged) {
  std::string joined = std::exchange(held_back_, {});
  held_until_ = kNever;
  if (!joined.empty()) tagged = joined += tagged;
  const bool was_empty = unsent_.empty();
  if (was_empty) Catch([&] { tagged.remove_prefix(socket().TryWrite(tagged)); });
  unsent_ += tagged;
  if (was_empty && !tagged.empty()) Wake();
}

std::pair<size_t, Deadline> Channel::Flush() {
  const std::scoped_lock lock(mutex_);
  if (held_until_ <= Clock::now()) Write("");
  if (unsent_.empty()) return {0, held_until_};
  // If the peer is gone, its last frames are still to be read, and may say why it left.
  const std::string_view rest = std::string_view(unsent_).substr(sent_);
  if (!Catch([&] { sent_ += socket().TryWrite(rest); }).ok()) sent_ = unsent_.size();
  if (sent_ > unsent_.size() / 2) unsent_ = unsent_.substr(std::exchange(sent_, 0));
  return {unsent_.size() - sent_, held_until_};
}

std::optional<Frame> Channel::Receive(Deadline deadline) {
  while (true) {
    if (std::optional<Frame> frame = parser_.Next()) return frame;
    const auto [unsent, next_flush] = Flush();
    const bool listens = side_ == Side::kClient || unsent < kMaxUnsentBytes;
    const auto events = static_cast<int16_t>((listens ? POLLIN : 0) | (unsent > 0 ? POLLOUT : 0));
    std::array<pollfd, 2> watched = {{{socket().fd(), events, 0}, {wakeup_.fd(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), MillisecondsUntil(std::min(deadline, next_flush)));
    if ((watched[0].revents & ~POLLOUT) != 0) {
      iovec part = {incoming_.data(), incoming_.size()};
      parser_.Feed({incoming_.data(), socket().TryRead({&part, 1})});
    }
    if (watched[1].revents != 0) wakeup_.Clear();
    if (watched[1].revents != 0 || Clock::now() >= deadline) return parser_.Next();
  }
}

}  // namespace pocketpod::transfer
