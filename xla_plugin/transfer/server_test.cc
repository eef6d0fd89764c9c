#include "xla_plugin/transfer/server.h"

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/transfer/peer.h"
#include "xla_plugin/transfer/server_testing.h"

namespace pocketpod::transfer {
namespace {

using namespace std::chrono_literals;

bool IsFreedSoon(const std::weak_ptr<const Ints>& values) {
  for (int i = 0; i < 5000 && !values.expired(); ++i) std::this_thread::sleep_for(2ms);
  return values.expired();
}

class TransferTest : public testing::TestWithParam<std::tuple<bool, int64_t>> {
 protected:
  const bool local_ = std::get<0>(GetParam());
  const int64_t size_ = std::get<1>(GetParam());
  Server server_{{{"127.0.0.1"}, kSecret, local_}};
  Peer peer_{To(server_.port())};
};
INSTANTIATE_TEST_SUITE_P(, TransferTest,
                         testing::Combine(testing::Bool(), testing::Values(kSmall, kLarge)));

TEST_P(TransferTest, AnOfferServesOnePullWhicheverComesFirst) {
  const auto values = OfferOn(server_, 1, size_);
  const Pulled early = PullFrom(peer_, 2, size_);
  const Pulled second = PullFrom(peer_, 2, size_);
  EXPECT_TRUE(PullFrom(peer_, 1, size_).Counts());
  EXPECT_EQ(peer_.link(), local_ ? Peer::Link::kLocal : Peer::Link::kTcp);
  EXPECT_TRUE(IsFreedSoon(values));
  OfferOn(server_, 2, size_);
  EXPECT_TRUE(early.Counts());
  EXPECT_TRUE(second.Fails(Code::kFailedPrecondition, "already pulled"));
  EXPECT_TRUE(PullFrom(peer_, 1, size_).Fails(Code::kFailedPrecondition, "uuid 1 from server"));
}

TEST_P(TransferTest, AUuidIsFreeAgainAsSoonAsItsPullHasEnded) {
  for (int round = 0; round < 3; ++round) {
    OfferOn(server_, 1, size_);
    EXPECT_ERROR(OfferOn(server_, 1, 1), Code::kAlreadyExists, "offered twice");
    EXPECT_TRUE(PullFrom(peer_, 1, size_).Counts());
  }
  EXPECT_FALSE(server_.offers().Withdraw(1));
}

TEST_P(TransferTest, AWrongPullLeavesTheOffer) {
  OfferOn(server_, 1, size_);
  EXPECT_TRUE(PullFrom(peer_, 1, size_ + 1).Fails(Code::kInvalidArgument, "their shapes differ"));
  EXPECT_TRUE(PullFrom(peer_, 1, size_).Counts());
}

TEST_P(TransferTest, APullerThatDiesOrStallsLeavesTheOfferToTheNext) {
  OfferOn(server_, 1, size_);
  const auto claim = [&](uint64_t timeout_ms) {
    ManualEndpoint puller = ManualEndpoint::Dial(server_.port(), false);
    puller.Send(PullRequest{1, 1, timeout_ms, Vector(size_)});
    while (puller.session.Read(nullptr).type == Type::kFound) {
    }
    return puller;
  };
  claim(0);
  const ManualEndpoint stalled = claim(300);
  EXPECT_TRUE(PullFrom(peer_, 1, size_).Counts());
}

TEST_P(TransferTest, ManyThreadsAtOnce) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (uint64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (uint64_t uuid = thread; uuid < (size_ == kSmall ? 400 : 4); uuid += 4) {
        const Pulled pulled = PullFrom(peer_, uuid, size_);
        OfferOn(server_, uuid, size_);
        EXPECT_TRUE(pulled.Counts());
      }
    });
  }
}

class ServerTest : public testing::Test {
 protected:
  Server server_{{{"127.0.0.1"}, kSecret}};
  Peer peer_{To(server_.port())};
};

TEST_F(ServerTest, DeadlinesPassWithoutOtherTraffic) {
  const auto values = OfferOn(server_, 1, kSmall, Clock::now() + 20ms);
  EXPECT_TRUE(IsFreedSoon(values));
  EXPECT_TRUE(PullFrom(peer_, 1, kSmall).Fails(Code::kDeadlineExceeded, "has expired"));
  const Pulled waiting = PullFrom(peer_, 3, kSmall);
  EXPECT_TRUE(
      PullFrom(peer_, 2, kSmall, 20ms).Fails(Code::kDeadlineExceeded, "no offer with that uuid"));
  OfferOn(server_, 2, kSmall);
  EXPECT_TRUE(PullFrom(peer_, 2, kSmall).Counts());
  server_.Close();
  EXPECT_TRUE(waiting.Fails(Code::kUnavailable, "server was closed"));
  EXPECT_TRUE(PullFrom(peer_, 4, kSmall).Fails(Code::kUnavailable, ""));
}

TEST_F(ServerTest, WithoutATimeoutAPullWarnsAndThenFails) {
  std::vector<std::string> warnings;
  Peer::Options options = To(server_.port());
  options.warn = [&](const std::string& text) { warnings.push_back(text); };
  options.limits = {.warning = 20ms, .idle_timeout = 300ms};
  Peer peer(options);
  EXPECT_TRUE(PullFrom(peer, 5, 1, std::nullopt).Fails(Code::kDeadlineExceeded, "pass a timeout"));
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].starts_with("The pull of uuid 5 from server has waited 0.02 s"));
}

TEST_F(ServerTest, AnArrayThatFailsFailsItsPull) {
  const auto offer = std::make_shared<Offer>(Vector(1));
  server_.offers().Add(1, offer, kNever);
  const Pulled pulled = PullFrom(peer_, 1, 1);
  offer->Fail({Code::kInternal, "Trace:\n" + std::string(5000, 'x') + "\nits cause\n"});
  EXPECT_TRUE(pulled.Fails(Code::kInternal, "An offered array failed: Trace: ... its cause"));
}

TEST_F(ServerTest, AnOfferThatIsWithdrawnHalfwayIsFreedAndNeverConfirmed) {
  const auto values = OfferOn(server_, 1, 4 * kLarge);
  ManualEndpoint control = ManualEndpoint::Dial(server_.port(), false);
  ManualEndpoint stream = ManualEndpoint::Dial(server_.port(), true);
  control.Send(PullRequest{7, 1, 0, Vector(4 * kLarge)});
  stream.Send(Fetch{control.Expect<Grant>().ticket, 0, 16 * kLarge});
  stream.Expect<Data>();
  EXPECT_TRUE(server_.offers().Withdraw(1));
  EXPECT_TRUE(IsFreedSoon(values));
  control.Send(Done{7});
  EXPECT_ERROR(control.Expect<Confirm>(), Code::kCancelled, "was cancelled");
}

TEST_F(ServerTest, AnAnswerThatCrossesACancelDoesNotCountAsAPull) {
  ManualEndpoint puller = ManualEndpoint::Dial(server_.port(), false);
  OfferOn(server_, 1, 1);
  puller.Send(PullRequest{7, 1, 0, Vector(1)});
  puller.Expect<Inline>();
  const std::jthread on_its_way([&] {
    std::this_thread::sleep_for(50ms);
    puller.Send(Cancel{7});
  });
  EXPECT_ERROR(OfferOn(server_, 1, 1), Code::kAlreadyExists, "offered twice");
  EXPECT_TRUE(PullFrom(peer_, 1, 1).Counts());
}

TEST_F(ServerTest, AnOfferThatWentToAStalledPullerStillExpires) {
  ManualEndpoint stalled = ManualEndpoint::Dial(server_.port(), false);
  OfferOn(server_, 1, 1, Clock::now() + 500ms);
  stalled.Send(PullRequest{7, 1, 0, Vector(1)});
  const Status final_status = server_.offers().Await(1, Clock::now() + 60s).value_or(Status());
  EXPECT_TRUE(IsError(final_status, Code::kDeadlineExceeded, "has expired"));
}

TEST_F(ServerTest, APeerThatIsLetGoFinishesItsPullsFirst) {
  const Pulled pulled = PullFrom(peer_, 1, kLarge);
  peer_.CloseWhenIdle();
  OfferOn(server_, 1, kLarge);
  EXPECT_TRUE(pulled.Counts());
  for (int i = 0; i < 5000 && peer_.link() != Peer::Link::kNone; ++i)
    std::this_thread::sleep_for(2ms);
  EXPECT_EQ(peer_.link(), Peer::Link::kNone);
}

TEST_F(ServerTest, AStreamGetsNothingWithoutATicket) {
  OfferOn(server_, 1, kSmall);
  ManualEndpoint guesser = ManualEndpoint::Dial(server_.port(), true);
  guesser.Send(Fetch{12345, 0, 4});
  EXPECT_ERROR(guesser.Expect<Data>(), Code::kAborted, "");
  EXPECT_TRUE(PullFrom(peer_, 1, kSmall).Counts());
}

TEST(LimitsTest, EachIsRefusedAtOnce) {
  Server server(
      {{"127.0.0.1"}, kSecret, false, {.offers = 1, .waiting_pulls = 1, .connections = 1}});
  Peer peer(To(server.port()));
  OfferOn(server, 1, 1);
  EXPECT_ERROR(OfferOn(server, 2, 1), Code::kResourceExhausted, "limit of 1 pending offers");
  const Pulled waiting = PullFrom(peer, 3, 1);
  EXPECT_TRUE(PullFrom(peer, 4, 1).Fails(Code::kResourceExhausted, "limit of 1 waiting pulls"));
  Peer::Options options = To(server.port());
  Peer second(options);
  EXPECT_TRUE(PullFrom(second, 1, 1).Fails(Code::kResourceExhausted, "limit of 1 connections"));
  options.limits.frame_bytes = 50;
  Peer terse(options);
  EXPECT_ERROR(PullFrom(terse, 1, 1), Code::kResourceExhausted, "past the limit of 50 B");
  peer.Close();
  EXPECT_TRUE(waiting.Fails(Code::kCancelled, "was closed"));
}

TEST(LimitsTest, ASilentStrangerIsSentAway) {
  const Server server({{"127.0.0.1"}, kSecret, false, {.handshake = 10ms}});
  const Socket stranger = DialLoopback(server.port());
  ExpectPlain<Greeting>(stranger);
  EXPECT_ERROR(ExpectPlain<Welcome>(stranger), Code::kDeadlineExceeded, "handshake");
}

class BadServerTest : public testing::Test {
 protected:
  const ServerKey key_{kSecret};
  Socket listener_ = Socket::Listen({"127.0.0.1"});
  Peer peer_{To(listener_.port())};
};

TEST_F(BadServerTest, OneThatNeverAnswers) {
  EXPECT_TRUE(PullFrom(peer_, 1, 1, 50ms).Fails(Code::kDeadlineExceeded, "has not answered"));
}

TEST_F(BadServerTest, OneThatDiesOrStallsHalfway) {
  for (const bool dies : {true, false}) {
    Peer peer(To(listener_.port()));
    const Pulled pulled = PullFrom(peer, 1, 100'000, dies ? 60s : 2s);
    ManualEndpoint control = ManualEndpoint::Accept(listener_, key_);
    control.Send(Grant{control.Expect<PullRequest>().id, 5});
    ManualEndpoint stream = ManualEndpoint::Accept(listener_, key_);
    EXPECT_EQ(stream.Expect<Fetch>().length, 400'000);
    stream.Send(Data{});
    stream.SendBare(std::string(1000, 'x'));
    if (dies) stream.session.socket->Shutdown();
    EXPECT_TRUE(dies ? pulled.Fails(Code::kUnavailable, "or died")
                     : pulled.Fails(Code::kDeadlineExceeded, "has stalled"));
  }
}

TEST_F(BadServerTest, OneThatSendsTheWrongAmountOrConfirmsEarly) {
  for (const std::string& answer : {Encode(Inline{1, "12345"}), Encode(Confirm{1})}) {
    Peer peer(To(listener_.port()));
    const Pulled pulled = PullFrom(peer, 1, 1);
    ManualEndpoint control = ManualEndpoint::Accept(listener_, key_);
    control.session.Write(answer, nullptr);
    EXPECT_TRUE(pulled.Fails(Code::kDataLoss, "malformed"));
  }
}

// Forbids a system call for this thread and those that it starts, as a container's policy might.
bool Forbid(uint32_t call) {
  std::array<sock_filter, 4> rules = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter = {rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

TEST(FallbackTest, PagesAreCopiedWhereTheyMayNotBeSpliced) {
  for (const uint32_t call : {SYS_vmsplice, SYS_splice}) {
    std::jthread([call] {
      if (!Forbid(call)) GTEST_SKIP() << "This system has no seccomp.";
      Server server({{"127.0.0.1"}, kSecret});
      Peer peer(To(server.port()));
      OfferOn(server, 1, kLarge);
      EXPECT_TRUE(PullFrom(peer, 1, kLarge).Counts());
    }).join();
  }
}

}  // namespace

}  // namespace pocketpod::transfer
