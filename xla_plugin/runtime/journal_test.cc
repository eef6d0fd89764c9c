#include "xla_plugin/runtime/journal.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "xla_plugin/runtime/fake_engine.h"

namespace pocketpod {
namespace {

using Counts = std::vector<int64_t>;

TEST(JournalTest, EachCallHasTheMostThatWasHeldSinceTheOneBefore) {
  RunStats journal;
  journal.NoteHbm(1000);
  journal.Open();
  for (const int bytes : {30, 70, 50}) journal.NoteHbm(bytes);
  journal.NoteCall(2);
  journal.NoteHbm(20);
  journal.NoteCall(-1);
  journal.NoteHbm(90);
  EXPECT_EQ(journal.Read().calls, (Counts{0, 0, 1}));
  EXPECT_EQ(journal.Read().hbm_bytes, (Counts{70, 20, 90}));
}

TEST(JournalTest, ALongRunKeepsItsSizeAndItsPeaks) {
  constexpr int kCalls = 100'000;
  constexpr int kPeakAt = 31'337;
  RunStats journal;
  journal.Open();
  for (int call = 0; call < kCalls; ++call) {
    journal.NoteHbm(call == kPeakAt ? 99 : 5);
    journal.NoteCall(0);
  }
  const auto [calls, samples, calls_per_sample] = journal.Read();
  EXPECT_EQ(calls, Counts{kCalls});
  EXPECT_LE(samples.size(), RunStats::kMaxSamples);
  EXPECT_EQ(std::ssize(samples), (kCalls + calls_per_sample - 1) / calls_per_sample);
  EXPECT_EQ(samples[kPeakAt / calls_per_sample], 99);
  EXPECT_EQ(std::ranges::count(samples, 5), std::ssize(samples) - 1);
}

TEST(JournalTest, ThreadsLoseNoCall) {
  RunStats journal;
  journal.Open();
  const auto run = [&](int entry) {
    for (int call = 1; call <= 2000; ++call) {
      journal.NoteHbm(call + entry);
      journal.NoteCall(entry);
    }
  };
  std::thread other(run, 1);
  run(0);
  other.join();
  EXPECT_EQ(journal.Read().calls, (Counts{2000, 2000}));
  EXPECT_EQ(std::ranges::max(journal.Read().hbm_bytes), 2001);
}

class JournalOfAPodTest : public testing::Test, public FakePod {};

TEST_F(JournalOfAPodTest, ItsPeakIsTheLedgers) {
  RunStats& journal = client.runtime().journal();
  journal.Open();
  const Sharded x = Shard(1);
  const Sharded y = Call(Adder(), {&x});
  EXPECT_EQ(journal.Read().hbm_bytes, Counts{client.memory(0).ledger().stats().peak_bytes_in_use});
}

}  // namespace
}  // namespace pocketpod
