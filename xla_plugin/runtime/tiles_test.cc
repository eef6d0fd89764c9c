#include "xla_plugin/runtime/tiles.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/runtime/fake_engine.h"

namespace pocketpod {
namespace {

class TilesTest : public testing::Test, public FakePod {
 protected:
  // Gives the second half of `source` to devices 0 and 2, and the first half to device 1.
  Sharded Halves(const Buffer& source) {
    const auto tile = std::make_shared<const Shape>(VectorShape(2));
    const auto storage =
        Split(source, std::make_shared<Tiling>(std::vector<int64_t>{2}, Ints{1, 0, 1}), *tile);
    Sharded shards;
    for (int d = 0; d < 3; ++d) {
      shards.push_back(std::make_unique<Buffer>(client.memory(d), tile, ShardRef{storage, d}));
    }
    return shards;
  }
};

TEST_F(TilesTest, ShardsAreViewsThatOutliveTheirSource) {
  const auto source = Upload({1, 2, 3, 4});
  const Sharded shards = Halves(*source);
  EXPECT_EQ(shards[1]->shard().Map().data, source->shard().Map().data);
  source->Delete();
  EXPECT_EQ(Firsts(shards), (Ints{3, 1, 3}));
}

TEST_F(TilesTest, AWriteThroughAnAddressShowsInNoOtherArray) {
  const auto source = Upload({1, 2, 3, 4});
  const Sharded shards = Halves(*source);
  *const_cast<std::byte*>(source->Expose().data) = std::byte{7};
  *const_cast<std::byte*>(shards[0]->Expose().data) = std::byte{8};
  EXPECT_EQ(Read(*source), (Ints{7, 2, 3, 4}));
  EXPECT_EQ(Firsts(shards), (Ints{8, 1, 3}));
}

TEST_F(TilesTest, TheSourcesErrorReachesTheShards) {
  const auto source = client.Poisoned({Code::kAborted, "broken"}, VectorShape(4), client.memory(0));
  EXPECT_ERROR(Read(*Halves(*source)[2]), Code::kAborted, "broken");
}

TEST_F(TilesTest, TilesMustMakeUpTheSource) {
  EXPECT_ERROR(Halves(*Upload({1, 2, 3})), Code::kInvalidArgument, "do not make up");
}

}  // namespace
}  // namespace pocketpod
