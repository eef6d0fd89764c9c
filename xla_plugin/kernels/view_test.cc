#include "xla_plugin/kernels/view.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "xla_plugin/kernels/memory.h"

namespace pocketpod::kernels {
namespace {

// Applies a window element by element. An element that is out of bounds becomes kOutside.
std::vector<int64_t> Apply(const Window& window, const std::vector<int64_t>& parent) {
  int64_t count = 1;
  for (const Range& range : window.ranges) count *= range.size;
  std::vector<int64_t> child;
  for (int64_t flat = 0; flat < count; ++flat) {
    std::vector<int64_t> index(window.ranges.size());
    int64_t rest = flat;
    for (size_t i = index.size(); i-- > 0; rest /= window.ranges[window.order[i]].size) {
      index[window.order[i]] = rest % window.ranges[window.order[i]].size;
    }
    int64_t offset = 0;
    bool is_inside = true;
    for (size_t i = 0; i < index.size(); ++i) {
      const Range& range = window.ranges[i];
      const int64_t at = range.start + index[i] * range.step;
      is_inside &= 0 <= at && at < range.extent;
      offset = offset * range.extent + at;
    }
    child.push_back(is_inside ? parent[offset] : kOutside);
  }
  return child;
}

constexpr int64_t kElements = 72;

// Returns a random chain of slices, reshapes and transposes, and its elements' places.
std::pair<View, std::vector<int64_t>> RandomView(std::mt19937& random, int64_t element_bits) {
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  View view{.buffer = 0, .windows = {}};
  std::vector<int64_t> places(kElements);
  std::iota(places.begin(), places.end(), 0);
  for (int64_t windows = between(1, 3); windows > 0; --windows) {
    Window window{.element_bits = element_bits, .ranges = {}, .order = {0, 1, 2}};
    int64_t rest = std::ssize(places);
    for (int dimension = 0; dimension < 3; ++dimension) {
      const int64_t extent = dimension == 2 ? rest : std::gcd(rest, between(1, 6));
      rest /= extent;
      const Range part = {extent, between(-1, extent), between(1, extent + 1), between(1, 2)};
      window.ranges.push_back(between(0, 1) == 0 ? part : Range{extent, 0, extent});
    }
    if (between(0, 2) == 0) std::ranges::shuffle(window.order, random);
    places = Apply(window, places);
    view.windows.push_back(window);
  }
  return {view, places};
}

TEST(ViewTest, AChainReadsAndWritesWhatItsWindowsDoOneElementAtATime) {
  std::mt19937 random(0);
  for (int round = 0; round < 400; ++round) {
    const int64_t bits = round % 2 == 0 ? 8 : 4;
    const auto [view, places] = RandomView(random, bits);
    constexpr uint8_t kPoison = 15;
    Memory memory(kElements * bits, bits == 8 ? 0x0f0f0f0f0f0f0f0f : ~uint64_t{0});
    std::vector<uint8_t> values(places.size());
    std::ranges::generate(values, [&] { return random() % kPoison; });
    std::vector<uint8_t> whole(kElements, kPoison);
    std::vector<uint8_t> seen = values;
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] == kOutside) {
        seen[i] = kPoison;
      } else {
        whole[places[i]] = values[i];
      }
    }

    memory.Write(view, Pack(values, bits));
    EXPECT_TRUE(std::ranges::equal(memory.bytes(), Pack(whole, bits))) << round;
    Unpack(memory.Read(view), bits, values);
    EXPECT_EQ(values, seen) << round;
    EXPECT_TRUE(FindOutOfBounds(view) || std::ranges::count(places, kOutside) == 0) << round;
  }
}

TEST(ViewTest, FootprintsOverlapIfTheyShareAnElement) {
  std::mt19937 random(1);
  std::set<bool> outcomes;
  for (int round = 0; round < 400; ++round) {
    const auto [one, ours] = RandomView(random, 16);
    const auto [other, theirs] = RandomView(random, 16);
    std::set<int64_t> taken(ours.begin(), ours.end());
    taken.erase(kOutside);
    const bool share = std::ranges::any_of(theirs, [&](int64_t at) { return taken.contains(at); });
    EXPECT_EQ(Footprint(one).Overlaps(Footprint(other)), share) << round;
    outcomes.insert(share);
  }
  EXPECT_EQ(outcomes.size(), 2);
}

View Rows(int64_t start, int64_t size, int64_t padding = 0) {
  return {0, {{32, {{20, start, size, 1, padding}, {128, 0, 128}}, {0, 1}}}};
}

TEST(ViewTest, OnlyTheEndOfAViewMayLieInThePadding) {
  EXPECT_EQ(FindOutOfBounds(Rows(16, 8)), "[16:24, 0:128] of the shape (20, 128)");
  EXPECT_FALSE(FindOutOfBounds(Rows(16, 8, 4)));
  EXPECT_TRUE(FindOutOfBounds(Rows(20, 4, 4)));
  EXPECT_FALSE(FindOutOfBounds(Rows(99, 0)));
  EXPECT_TRUE(FindOutOfBounds(Rows(0, -1)));
}

TEST(ViewTest, GarbageIndicesOverflowNothing) {
  constexpr int64_t kMost = INT32_MAX;
  const Range huge = {1, 0, kMost};
  EXPECT_GT(SizeInBits({0, {{32, {huge, huge, huge}, {0, 1, 2}}}}), kMost * 32);
  const View far = {0, {{32, {{2, kMost, 1}, {kMost, -kMost, 1}, {64, 0, 2}}, {0, 1, 2}}}};
  ForEachRun(far, [](int64_t offset, int64_t) { EXPECT_EQ(offset, kOutside); });
}

}  // namespace
}  // namespace pocketpod::kernels
