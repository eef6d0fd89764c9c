#include "xla_plugin/runtime/tiling.h"

#include <gtest/gtest.h>

#include <memory>
#include <numeric>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/runtime/fake_engine.h"

namespace pocketpod {
namespace {

class TilingTest : public testing::Test {
 protected:
  TilingTest() { std::iota(values_.begin(), values_.end(), 0); }

  static const std::byte* Bytes(const Ints& values) {
    return reinterpret_cast<const std::byte*>(values.data());
  }

  static Ints Values(const StridedArray& array, const Shape& shape) {
    Ints values(shape.bytes() / sizeof(int32_t));
    CopyToDense(array, shape, reinterpret_cast<std::byte*>(values.data()));
    return values;
  }

  std::vector<View> Shards() const {
    std::vector<View> shards(6);
    for (int d = 0; d < 6; ++d) shards[d] = {tiling_.Tile(whole_, tile_, d), nullptr};
    return shards;
  }

  // A 4x6 matrix in 2x2 tiles, on six devices.
  Ints values_ = Ints(24);
  const Shape tile_ = {ElementType::Named("s32"), {2, 3}};
  const Tiling tiling_ = {{2, 2}, {3, 1, 2, 0, 1, 1}};
  const StridedArray whole_ = {Bytes(values_), {24, 4}};
  const std::shared_ptr<Allocator> allocator_ = std::make_shared<Allocator>();
};

TEST_F(TilingTest, EachDeviceSeesItsTile) {
  EXPECT_EQ(tiling_.Whole(tile_).ToString(), "s32[4,6]");
  EXPECT_EQ(Values(Shards()[0], tile_), (Ints{15, 16, 17, 21, 22, 23}));
  EXPECT_EQ(Values(Shards()[5], tile_), (Ints{3, 4, 5, 9, 10, 11}));
  EXPECT_ERROR(Tiling({2, 2}, {0, 1, 2, 2}), Code::kInternal, "on no device");
}

TEST_F(TilingTest, TilesOfOneArrayAreAssembledWithoutACopy) {
  EXPECT_EQ(tiling_.Assemble(Shards(), tile_, *allocator_).data, whole_.data);
}

TEST_F(TilingTest, TilesFromElsewhereAreCopiedIntoPlace) {
  std::vector<View> shards = Shards();
  const Ints column_major = {-1, -4, -2, -5, -3, -6};
  shards[2] = {{Bytes(column_major), {4, 8}}, nullptr};
  EXPECT_EQ(
      Values(tiling_.Assemble(shards, tile_, *allocator_), tiling_.Whole(tile_)),
      (Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, -1, -2, -3, 15, 16, 17, -4, -5, -6, 21, 22, 23}));
}

TEST_F(TilingTest, ReplicasThatDifferAreFoundAndStacked) {
  std::vector<View> shards = Shards();
  Ints replica = {3, 4, 5, 9, 10, 11};
  shards[4] = {{Bytes(replica), {12, 4}}, nullptr};
  EXPECT_TRUE(tiling_.ReplicasAgree(shards, tile_));
  replica[5] = -1;
  EXPECT_FALSE(tiling_.ReplicasAgree(shards, tile_));

  const Tiling stack = Tiling::Stacking(shards, tile_);
  EXPECT_EQ(stack.Whole(tile_).ToString(), "s32[5,2,3]");
  const View stacked = stack.Assemble(shards, tile_, *allocator_);
  for (int d = 0; d < 6; ++d) {
    EXPECT_EQ(Values(stack.Tile(stacked, tile_, d), tile_), Values(shards[d], tile_));
  }
}

}  // namespace
}  // namespace pocketpod
