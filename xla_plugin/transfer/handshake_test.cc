#include "xla_plugin/transfer/handshake.h"

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "xla_plugin/transfer/relay.h"
#include "xla_plugin/transfer/server_testing.h"

namespace pocketpod::transfer {
namespace {

using namespace std::string_literals;

constexpr std::string_view kForged = "failed authentication";

// These sizes are from docs/transfer-protocol.md.
constexpr size_t kGreetingBytes = 12 + 48;
constexpr size_t kHelloBytes = 12 + 65;
constexpr size_t kWelcomeBytes = 12 + 40;
constexpr size_t kTaggedBytes = 12 + 16 + 16;

class HandshakeTest : public testing::Test {
 protected:
  // Returns the outcome of a pull of a new offer, through a relay that flips one bit.
  Pulled PullThrough(std::optional<Relay::Flip> flip, int64_t size) {
    OfferOn(server_, ++uuid_, size);
    const Relay relay(server_.port(), flip);
    Peer::Options options = To(relay.port());
    options.local = false;
    Peer peer(options);
    const Pulled pulled = PullFrom(peer, uuid_, size);
    pulled.status.wait();
    return pulled;
  }

  Server server_{{{"127.0.0.1"}, kSecret}};
  uint64_t uuid_ = 0;
};

TEST_F(HandshakeTest, ATunnelThatChangesNothingIsNoObstacle) {
  EXPECT_TRUE(PullThrough(std::nullopt, kSmall).Counts());
  EXPECT_TRUE(PullThrough(std::nullopt, kLarge).Counts());
}

TEST_F(HandshakeTest, EveryByteOfItsMessagesIsCovered) {
  const auto expect_covered = [&](bool toward_server, size_t start, size_t bytes) {
    for (size_t byte = start + kFrameHeaderBytes; byte < start + bytes; ++byte) {
      EXPECT_TRUE(PullThrough({{0, toward_server, byte}}, 1)
                      .Fails(Code::kUnauthenticated, "the handshake was altered"))
          << byte;
    }
  };
  expect_covered(false, 0, kGreetingBytes);
  expect_covered(true, 0, kHelloBytes);
  expect_covered(false, kGreetingBytes, kWelcomeBytes);
}

TEST_F(HandshakeTest, EveryByteOfAControlFrameIsCovered) {
  const size_t request = Encode(PullRequest{1, 1, 1, Vector(1)}).size() - kFrameHeaderBytes;
  for (size_t byte = 0; byte < kTaggedBytes + request; ++byte) {
    EXPECT_TRUE(
        PullThrough({{0, true, kHelloBytes + byte}}, 1).Fails(Code::kUnauthenticated, kForged))
        << byte;
  }
  // The answer has an id, a count and the array's four bytes.
  for (size_t byte = 0; byte < kTaggedBytes + 16; ++byte) {
    EXPECT_TRUE(PullThrough({{0, false, kGreetingBytes + kWelcomeBytes + byte}}, 1)
                    .Fails(Code::kUnauthenticated, kForged))
        << byte;
  }
}

TEST_F(HandshakeTest, AStreamsFramesAreCoveredAndItsBareBytesAreNot) {
  constexpr int64_t kSize = 20'000;
  constexpr size_t kFetchOffset = kHelloBytes + 12 + 16 + 8;
  constexpr size_t kData = kGreetingBytes + kWelcomeBytes;
  EXPECT_TRUE(PullThrough({{1, true, kFetchOffset}}, kSize).Fails(Code::kUnauthenticated, kForged));
  EXPECT_TRUE(PullThrough({{1, false, kData + 6}}, kSize).Fails(Code::kUnauthenticated, kForged));
  // docs/transfer.md warns of this.
  const Pulled altered = PullThrough({{1, false, kData + kTaggedBytes}}, kSize);
  EXPECT_TRUE(altered.status.get().ok());
  EXPECT_EQ(altered.values->front(), 1);
}

TEST_F(HandshakeTest, AFrameIsGoodOnlyOnceInItsPlaceDirectionAndConnection) {
  const std::string cancel = Encode(Cancel{7});
  const std::string pull = Encode(PullRequest{8, 1, 0, Vector(1)});
  ManualEndpoint other = ManualEndpoint::Dial(server_.port(), false);
  const std::map<std::string, std::function<std::string(Session&)>> faults = {
      {"without tags", [&](Session&) { return std::string(pull); }},
      {"replayed",
       [&](Session& session) {
         const std::string once = WithTags(cancel, session.outgoing);
         return once + once;
       }},
      {"reordered",
       [&](Session& session) {
         const std::string first = WithTags(cancel, session.outgoing);
         return WithTags(pull, session.outgoing) + first;
       }},
      {"of another connection", [&](Session&) { return WithTags(pull, other.session.outgoing); }},
      {"of the other direction",
       [&](Session& session) {
         std::swap(session.incoming, session.outgoing);
         return WithTags(pull, session.outgoing);
       }},
  };
  OfferOn(server_, 1, 1);
  for (const auto& [name, make] : faults) {
    ManualEndpoint puller = ManualEndpoint::Dial(server_.port(), false);
    puller.SendBare(make(puller.session));
    // The type is read without the keys, which one of the faults has used up.
    std::string header(kFrameHeaderBytes, '\0');
    iovec part = {header.data(), header.size()};
    puller.session.socket->Read({&part, 1}, nullptr);
    EXPECT_EQ(header[6], static_cast<char>(Type::kFailure)) << name;
  }
  Peer peer(To(server_.port()));
  EXPECT_TRUE(PullFrom(peer, 1, 1).Counts());
}

TEST_F(HandshakeTest, WhoeverRelaysItCannotUseTheConnection) {
  OfferOn(server_, 1, 1);
  const Socket listener = Socket::Listen({"127.0.0.1"});
  Peer peer(To(listener.port()));
  const Pulled pulled = PullFrom(peer, 1, 1);
  const std::shared_ptr<const Socket> to_peer = AcceptNext(listener);
  const Socket to_server = DialLoopback(server_.port());
  to_peer->Write(Encode(ExpectPlain<Greeting>(to_server)), nullptr);
  const auto hello = ExpectPlain<Hello>(*to_peer);
  to_server.Write(Encode(hello), nullptr);
  const auto welcome = ExpectPlain<Welcome>(to_server);

  to_server.Write(Encode(PullRequest{1, 1, 0, Vector(1)}), nullptr);
  EXPECT_EQ(ReadFrame(to_server, nullptr, nullptr).type, Type::kFailure);

  // A Hello that was recorded is of no use for another connection either.
  const Socket again = DialLoopback(server_.port());
  ExpectPlain<Greeting>(again);
  again.Write(Encode(hello), nullptr);
  EXPECT_ERROR(ExpectPlain<Welcome>(again), Code::kUnauthenticated, "the same secret");

  // The peer moves to the server's Unix socket, past the relay, and finds the offer untouched.
  to_peer->Write(Encode(welcome), nullptr);
  EXPECT_TRUE(pulled.Counts());
}

TEST_F(HandshakeTest, AnotherSecretGetsNothing) {
  OfferOn(server_, 1, 1);
  Peer stranger(To(server_.port(), Secret::Random("0123456789abcdeF")));
  EXPECT_TRUE(PullFrom(stranger, 1, 1).Fails(Code::kUnauthenticated, "POCKETPOD_TRANSFER_SECRET"));
}

TEST_F(HandshakeTest, APublicKeyThatFixesTheExchangeIsRefused) {
  const Socket stranger = DialLoopback(server_.port());
  ExpectPlain<Greeting>(stranger);
  stranger.Write(Encode(Hello{}), nullptr);
  EXPECT_ERROR(ExpectPlain<Welcome>(stranger), Code::kUnauthenticated, "public key");
}

TEST_F(HandshakeTest, VersionOneIsToldSoOnEitherSide) {
  const Socket old_puller = DialLoopback(server_.port());
  ExpectPlain<Greeting>(old_puller);
  old_puller.Write("ppod\1\0\2\0\31\0\0\0"s + std::string(25, 'x'), nullptr);
  EXPECT_ERROR(ExpectPlain<Welcome>(old_puller), Code::kFailedPrecondition, "versions 1 and 2");

  const Socket listener = Socket::Listen({"127.0.0.1"});
  Peer peer(To(listener.port()));
  const Pulled pulled = PullFrom(peer, 1, 1);
  const std::shared_ptr<const Socket> old_server = AcceptNext(listener);
  old_server->Write("ppod\1\0\1\0\20\0\0\0"s + std::string(16, 'x'), nullptr);
  EXPECT_TRUE(pulled.Fails(Code::kFailedPrecondition, "versions 1 and 2"));
}

}  // namespace
}  // namespace pocketpod::transfer
