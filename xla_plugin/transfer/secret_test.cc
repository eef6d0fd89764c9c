#include "xla_plugin/transfer/secret.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "xla_plugin/transfer/server_testing.h"

namespace {

std::atomic<int> stretches = 0;
std::atomic<bool> is_stretching = false;

}  // namespace

// The linker redirects the calls of libsodium's function here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" int __real_crypto_pwhash(uint8_t*, uint64_t, const char*, uint64_t, const uint8_t*,
                                    uint64_t, size_t, int);
extern "C" int __wrap_crypto_pwhash(uint8_t* key, uint64_t key_bytes, const char* password,
                                    uint64_t password_bytes, const uint8_t* salt, uint64_t passes,
                                    size_t memory, int algorithm) {
  ++stretches;
  EXPECT_FALSE(is_stretching.exchange(true)) << "Two threads are stretching at once.";
  const int result = __real_crypto_pwhash(key, key_bytes, password, password_bytes, salt, passes,
                                          memory, algorithm);
  is_stretching = false;
  return result;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace pocketpod::transfer {
namespace {

class SecretTest : public testing::Test {
 protected:
  SecretTest() { stretches = 0; }
};

TEST_F(SecretTest, ARandomOneIsNeverStretched) {
  Server server({{"127.0.0.1"}, kSecret});
  Peer peer(To(server.port()));
  OfferOn(server, 1, 1);
  EXPECT_TRUE(PullFrom(peer, 1, 1).Counts());
  EXPECT_EQ(stretches, 0);
}

TEST_F(SecretTest, ATypedOneIsStretchedOnceOnEachSideWhoeverConnects) {
  Server server({{"127.0.0.1"}, Secret::Typed("word")});
  EXPECT_EQ(stretches, 1);
  Peer stranger(To(server.port(), Secret::Random("word")));
  const Secret typed = Secret::Typed("word");
  for (uint64_t uuid = 0; uuid < 3; ++uuid) {
    OfferOn(server, uuid, 20'000);
    EXPECT_TRUE(PullFrom(stranger, uuid, 20'000).Fails(Code::kUnauthenticated, "same secret"));
    Peer peer(To(server.port(), typed));
    EXPECT_TRUE(PullFrom(peer, uuid, 20'000).Counts());
  }
  EXPECT_EQ(stretches, 2);
}

TEST_F(SecretTest, ThreadsTakeTurnsAndShareTheKeyOfASalt) {
  const Secret typed = Secret::Typed("word");
  std::vector<Key> keys(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      threads.emplace_back([&, i] { keys[i] = typed.KeyFor({static_cast<uint8_t>(i % 2)}); });
    }
  }
  EXPECT_EQ(stretches, 2);
  EXPECT_EQ(keys[0], keys[2]);
  EXPECT_NE(keys[0], keys[1]);
}

TEST_F(SecretTest, APeerThatWasSlowToStretchDialsAgainWithTheSameKey) {
  const Socket listener = Socket::Listen({"127.0.0.1"});
  const ServerKey own(Secret::Typed("word"));
  Peer::Options options = To(listener.port(), Secret::Typed("word"));
  options.limits.handshake = std::chrono::milliseconds(1);
  Peer peer(options);
  const Pulled pulled = PullFrom(peer, 1, 1);
  AcceptNext(listener)->Write(Encode(Greeting{own.salt, KeyPair().public_key()}), nullptr);
  ManualEndpoint server = ManualEndpoint::Accept(listener, own);
  server.Send(Inline{server.Expect<PullRequest>().id, std::string(4, '\0')});
  EXPECT_TRUE(pulled.Counts());
  EXPECT_EQ(stretches, 2);
}

TEST_F(SecretTest, AStreamDoesNotStretchForAnotherSalt) {
  const Socket listener = Socket::Listen({"127.0.0.1"});
  const ServerKey own(Secret::Typed("word"));
  Peer peer(To(listener.port(), Secret::Typed("word")));
  const Pulled pulled = PullFrom(peer, 1, 20'000);
  ManualEndpoint server = ManualEndpoint::Accept(listener, own);
  server.Send(Grant{server.Expect<PullRequest>().id, 5});
  EXPECT_ERROR(ManualEndpoint::Accept(listener, ServerKey(kSecret)), Code::kUnauthenticated,
               "same secret");
  EXPECT_TRUE(pulled.Fails(Code::kUnauthenticated, "same secret"));
  EXPECT_EQ(stretches, 2);
}

}  // namespace
}  // namespace pocketpod::transfer
