#include "xla_plugin/runtime/run_stats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "xla_plugin/runtime/fake_engine.h"

namespace pocketpod {
namespace {

using Counts = std::vector<int64_t>;

TEST(RunStatsTest, EachCallHasTheMostThatWasHeldSinceTheOneBefore) {
  RunStats run_stats;
  run_stats.RecordHbm(1000);
  run_stats.Open();
  for (const int bytes : {30, 70, 50}) run_stats.RecordHbm(bytes);
  run_stats.RecordCall(2);
  run_stats.RecordHbm(20);
  run_stats.RecordCall(-1);
  run_stats.RecordHbm(90);
  EXPECT_EQ(run_stats.Read().calls, (Counts{0, 0, 1}));
  EXPECT_EQ(run_stats.Read().hbm_bytes, (Counts{70, 20, 90}));
}

TEST(RunStatsTest, ALongRunKeepsItsSizeAndItsPeaks) {
  constexpr int kCalls = 100'000;
  constexpr int kPeakAt = 31'337;
  RunStats run_stats;
  run_stats.Open();
  for (int call = 0; call < kCalls; ++call) {
    run_stats.RecordHbm(call == kPeakAt ? 99 : 5);
    run_stats.RecordCall(0);
  }
  const auto [calls, samples, calls_per_sample] = run_stats.Read();
  EXPECT_EQ(calls, Counts{kCalls});
  EXPECT_LE(samples.size(), RunStats::kMaxSamples);
  EXPECT_EQ(std::ssize(samples), (kCalls + calls_per_sample - 1) / calls_per_sample);
  EXPECT_EQ(samples[kPeakAt / calls_per_sample], 99);
  EXPECT_EQ(std::ranges::count(samples, 5), std::ssize(samples) - 1);
}

TEST(RunStatsTest, ThreadsLoseNoCall) {
  RunStats run_stats;
  run_stats.Open();
  const auto run = [&](int stats_index) {
    for (int call = 1; call <= 2000; ++call) {
      run_stats.RecordHbm(call + stats_index);
      run_stats.RecordCall(stats_index);
    }
  };
  std::thread other(run, 1);
  run(0);
  other.join();
  EXPECT_EQ(run_stats.Read().calls, (Counts{2000, 2000}));
  EXPECT_EQ(std::ranges::max(run_stats.Read().hbm_bytes), 2001);
}

class RunStatsOfAPodTest : public testing::Test, public FakePod {};

TEST_F(RunStatsOfAPodTest, ItsPeakIsTheMemoryAccounts) {
  RunStats& run_stats = client.runtime().run_stats();
  run_stats.Open();
  const Sharded x = Shard(1);
  const Sharded y = Call(Adder(), {&x});
  EXPECT_EQ(run_stats.Read().hbm_bytes,
            Counts{client.memory(0).account().stats().peak_bytes_in_use});
}

}  // namespace
}  // namespace pocketpod
