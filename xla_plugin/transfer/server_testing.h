// Helpers for the tests of servers and peers.

#ifndef XLA_PLUGIN_TRANSFER_SERVER_TESTING_H_
#define XLA_PLUGIN_TRANSFER_SERVER_TESTING_H_

#include <gtest/gtest.h>
#include <poll.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <utility>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/transfer/peer.h"
#include "xla_plugin/transfer/server.h"
#include "xla_plugin/transfer/testing.h"

namespace pocketpod::transfer {

inline const Secret kSecret = Secret::Random("0123456789abcdef");
inline constexpr int64_t kSmall = 100;
inline constexpr int64_t kLarge = 3'000'000;

inline Manifest Vector(int64_t size) { return OneLeaf({size}, {size}); }

struct Pulled {
  std::shared_ptr<Ints> values;
  std::shared_future<Status> status;

  testing::AssertionResult Counts() const {
    if (!status.get().ok()) return testing::AssertionFailure() << status.get().message;
    return testing::AssertionResult(*values == Counting(values->size()));
  }
  testing::AssertionResult Fails(Code code, std::string_view text) const {
    return IsError(status.get(), code, text);
  }
};

inline Pulled PullFrom(Peer& peer, uint64_t uuid, int64_t size,
                       std::optional<Duration> timeout = std::chrono::seconds(60)) {
  const auto values = std::make_shared<Ints>(size);
  const auto promise = std::make_shared<std::promise<Status>>();
  Pulled pulled = {values, promise->get_future()};
  Pull pull = {
      uuid, Vector(size), {}, timeout, [promise](const Status& s) { promise->set_value(s); }};
  pull.destination.Add(std::as_writable_bytes(std::span(*values)), values);
  peer.Start(std::move(pull));
  return pulled;
}

inline Peer::Options To(uint16_t port, const Secret& secret = kSecret) {
  return {"server", {{"127.0.0.1", port}}, secret};
}

inline std::weak_ptr<const Ints> OfferOn(Server& server, uint64_t uuid, int64_t size,
                                         Deadline deadline = kNever) {
  const auto offer = std::make_shared<Offer>(Vector(size));
  server.offers().Add(uuid, offer, deadline);
  return ProvideCounting(*offer);
}

inline Socket DialLoopback(uint16_t port) { return Socket::Dial({"127.0.0.1", port}, nullptr); }

inline std::shared_ptr<const Socket> AcceptNext(const Socket& listener) {
  listener.Await(POLLIN, nullptr);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  return std::make_shared<Socket>(listener.TryAccept().value());
}

// Reads a frame of the handshake, which has no tags.
template <typename Message>
Message ExpectPlain(const Socket& socket) {
  return Decode<Message>(ReadFrame(socket, nullptr, nullptr));
}

// A client or a server that a test drives frame by frame.
struct ManualEndpoint {
  static ManualEndpoint Dial(uint16_t port, bool is_stream) {
    const auto key_for = [](const Salt& salt) { return kSecret.KeyFor(salt); };
    return {ClientHandshake(DialLoopback(port), key_for, is_stream, nullptr).session};
  }
  static ManualEndpoint Accept(const Socket& listener, const ServerKey& own) {
    return {ServerHandshake(AcceptNext(listener), own, 0, nullptr).session};
  }
  void Send(const auto& message) { session.Write(Encode(message), nullptr); }
  void SendBare(std::string_view bytes) const { session.socket->Write(bytes, nullptr); }
  template <typename Message>
  Message Expect() {
    return Decode<Message>(session.Read(nullptr));
  }
  Session session;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SERVER_TESTING_H_
