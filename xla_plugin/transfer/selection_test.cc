#include "xla_plugin/transfer/selection.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/transfer/testing.h"

namespace pocketpod::transfer {
namespace {

Selection Select(const Manifest& offered, const Manifest& wanted) {
  const auto offer = std::make_shared<Offer>(offered);
  ProvideCounting(*offer);
  CheckMatch(offered, wanted);
  return {offer, wanted};
}

// Computes the wanted values one element at a time.
Ints Expected(const Spec& wanted) {
  Ints values;
  for (const int64_t tile : wanted.tiles) {
    for (int64_t element = 0; element < wanted.tile_bytes() / 4; ++element) {
      int64_t value = 0;
      int64_t rest = element;
      int64_t scale = 1;
      for (size_t dim = wanted.dims.size(); dim-- > 0; scale *= wanted.dims[dim]) {
        value += (wanted.Origin(tile)[dim] + (rest % wanted.tile_dims[dim])) * scale;
        rest /= wanted.tile_dims[dim];
      }
      values.push_back(static_cast<int32_t>(value));
    }
  }
  return values;
}

TEST(SelectionTest, AnyTilesFromAnyOthersInAnyRanges) {
  std::mt19937 random(1);
  const Dims lengths = {1, 2, 3, 6};
  for (int round = 0; round < 300; ++round) {
    Dims dims(random() % 4);
    Dims from;
    Dims to;
    for (int64_t& length : dims) {
      length = random() % 4 == 0 ? 1 : 6;
      from.push_back(std::min(length, lengths[random() % 4]));
      to.push_back(std::min(length, lengths[random() % 4]));
    }
    Manifest wanted = OneLeaf(dims, to);
    std::erase_if(wanted.specs[0].tiles,
                  [&](int64_t tile) { return tile > 0 && random() % 3 == 0; });
    const Selection selection = Select(OneLeaf(dims, from), wanted);
    std::string bytes;
    while (std::ssize(bytes) < selection.bytes()) {
      const auto length = static_cast<int64_t>(random() % (selection.bytes() - bytes.size() + 1));
      selection.ForEachRun(std::ssize(bytes), length, [&](std::string_view run) { bytes += run; });
    }
    Ints values(bytes.size() / 4);
    std::memcpy(values.data(), bytes.data(), bytes.size());
    ASSERT_EQ(values, Expected(wanted.specs[0])) << round;
  }
}

TEST(SelectionTest, WholeRowsAreOneRun) {
  const Selection selection = Select(OneLeaf({8, 5, 3}, {8, 5, 3}), OneLeaf({8, 5, 3}, {4, 5, 3}));
  std::vector<size_t> runs;
  selection.ForEachRun(0, selection.bytes(),
                       [&](std::string_view run) { runs.push_back(run.size()); });
  EXPECT_EQ(runs, (std::vector<size_t>{240, 240}));
  EXPECT_ERROR(selection.ForEachRun(1, 480, nullptr), Code::kOutOfRange, "does not have");
  EXPECT_ERROR(selection.ForEachRun(-1, 1, nullptr), Code::kOutOfRange, "does not have");
}

TEST(SelectionTest, AnOfferOfSomeTilesServesOnlyWhatLiesInThem) {
  Manifest offered = OneLeaf({6, 4}, {2, 4});
  offered.specs[0].tiles = {1, 2};
  Manifest wanted = OneLeaf({6, 4}, {3, 2});
  wanted.specs[0].tiles = {3};
  Ints values;
  Select(offered, wanted).ForEachRun(0, 24, [&](std::string_view run) {
    const auto* first = reinterpret_cast<const int32_t*>(run.data());
    values.insert(values.end(), first, first + (run.size() / 4));
  });
  EXPECT_EQ(values, (Ints{14, 15, 18, 19, 22, 23}));
  wanted.specs[0].tiles = {1, 3};
  EXPECT_ERROR(
      CheckMatch(offered, wanted), Code::kFailedPrecondition,
      "only 2 of the 3 shards of the leaf .w, a int32[6,4], and lacks some of the shard at [0,2]");
}

}  // namespace

}  // namespace pocketpod::transfer
