#include "xla_plugin/transfer/wire.h"

#include <gtest/gtest.h>

#include <random>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/transfer/selection.h"
#include "xla_plugin/transfer/testing.h"

namespace pocketpod::transfer {
namespace {

using namespace std::string_literals;

std::optional<Frame> Parse(std::string_view bytes) {
  FrameParser parser(kSmallFrameBytes, nullptr);
  parser.Feed(bytes);
  return parser.Next();
}

TEST(WireTest, AFrameIsAsDocumented) {
  EXPECT_EQ(Encode(Failure{258, 3, "no"}),
            "ppod\2\0\4\0\17\0\0\0"s + "\2\1\0\0\0\0\0\0"s + "\3" + "\2\0\0\0no"s);
}

TEST(WireTest, FramesArriveAByteAtATime) {
  const std::string bytes = Encode(PullRequest{1, 2, 3, OneLeaf({4, 6}, {2, 6})}) + Encode(Done{9});
  FrameParser parser(kSmallFrameBytes, nullptr);
  std::vector<Frame> frames;
  for (const char& byte : bytes) {
    parser.Feed({&byte, 1});
    if (auto frame = parser.Next()) frames.push_back(*frame);
  }
  ASSERT_EQ(frames.size(), 2);
  EXPECT_EQ(Decode<PullRequest>(frames[0]).manifest.leaf(0).tiles, (Dims{0, 1}));
  EXPECT_EQ(Decode<Done>(frames[1]).id, 9);
  EXPECT_ERROR(Decode<Cancel>(frames[1]), Code::kDataLoss, "malformed");
}

TEST(WireTest, AHeaderIsRefusedBeforeItsBodyComes) {
  EXPECT_ERROR(Parse("GE"), Code::kFailedPrecondition, "does not speak");
  EXPECT_ERROR(Parse("ppod\7\0\1\0\0\0\0\0"s), Code::kFailedPrecondition, "versions 7 and 2");
  EXPECT_ERROR(Parse("ppod\2\0\5\0\0\0\0\100"s), Code::kResourceExhausted,
               "1.0 GiB is past the limit of 8.0 KiB");
}

TEST(WireTest, APeersFailureIsAlwaysAPrintableError) {
  const Status status = Failure{1, 0, "\33[2J\xff"}.status();
  EXPECT_TRUE(IsError(status, Code::kUnknown, "\\x1b[2J\\xff"));
}

TEST(WireTest, FramesWithTagsArriveAByteAtATime) {
  Authenticator sender(Key{1});
  Authenticator receiver(Key{1});
  std::string bytes = WithTags(Encode(Data{}), sender);
  bytes += WithTags(Encode(Done{9}), sender);
  FrameParser parser(kSmallFrameBytes, &receiver);
  std::vector<Frame> frames;
  for (size_t at = 0; at < bytes.size(); ++at) {
    EXPECT_LE(parser.missing(), bytes.size() - at);
    parser.Feed({&bytes[at], 1});
    if (auto frame = parser.Next()) frames.push_back(*frame);
  }
  ASSERT_EQ(frames.size(), 2);
  EXPECT_EQ(frames[0].type, Type::kData);
  EXPECT_EQ(Decode<Done>(frames[1]).id, 9);
}

// Takes damaged requests as far as a server would. The sanitizers judge what is touched.
TEST(WireTest, Fuzz) {
  const Manifest offered = OneLeaf({4, 6}, {2, 3});
  const auto offer = std::make_shared<Offer>(offered);
  ProvideCounting(*offer);
  const std::string good = Encode(PullRequest{1, 2, 3, OneLeaf({4, 6}, {1, 6})});
  const std::string extremes = "\0\1\2\3\4\6\100\177\200\377"s;
  std::mt19937 random(1);
  int served = 0;
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string bytes = good + good;
    for (int edits = 1 + static_cast<int>(random() % 4); edits > 0; --edits) {
      const size_t at = random() % bytes.size();
      const auto kind = random() % 10;
      if (kind == 0) bytes.erase(at, random() % 9);
      if (kind == 1) bytes.insert(at, good.substr(random() % good.size(), 8));
      if (kind == 2) bytes[at] = static_cast<char>(random());
      if (kind > 2) bytes[at] = extremes[random() % extremes.size()];
    }
    const Status status = Catch([&] {
      FrameParser parser(kSmallFrameBytes, nullptr);
      for (std::string_view rest = bytes; !rest.empty();) {
        parser.Feed(internal::Take(rest, 1 + (random() % rest.size())));
        while (const std::optional<Frame> frame = parser.Next()) {
          const Manifest wanted = Decode<PullRequest>(*frame).manifest;
          Validate(wanted);
          CheckMatch(offered, wanted);
          std::string copy;
          const Selection selection(offer, wanted);
          selection.ForEachRun(0, selection.bytes(), [&](std::string_view run) { copy += run; });
          ASSERT_LE(copy.size(), 4 * 6 * 4);
          ++served;
        }
      }
    });
    ASSERT_NE(status.code, Code::kInternal) << status.message;
    refused += status.ok() ? 0 : 1;
  }
  EXPECT_GT(served, 1000);
  EXPECT_GT(refused, 1000);
}

}  // namespace

}  // namespace pocketpod::transfer
