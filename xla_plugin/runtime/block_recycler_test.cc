#include "xla_plugin/runtime/block_recycler.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <chrono>
#include <memory>
#include <thread>

namespace pocketpod {
namespace {

using namespace std::chrono_literals;

// The allocator itself keeps no block of this size.
constexpr size_t kBytes = Allocator::kMaxKeptBytes + 1;

std::shared_ptr<BlockRecycler> MakeRecycler(BlockRecycler::Clock::duration keep_for = 1h) {
  return std::make_shared<BlockRecycler>(std::make_shared<Allocator>(), keep_for);
}

// Allocates a block, marks it and drops it. Returns where it was.
std::byte* Use(BlockRecycler& recycler) {
  const Block block = recycler.Allocate(kBytes);
  block.get()[kBytes - 1] = std::byte{1};
  return block.get();
}

// Asks the kernel whether the marked page of a block is still in memory.
bool IsHeld(std::byte* data) {
  unsigned char is_resident = 0;
  return mincore(data + kBytes - 1, 1, &is_resident) == 0 && is_resident != 0;
}

TEST(BlockRecycler, ASingleUseIsFreedAtOnceAndALoopGetsItsBlockBack) {
  const auto recycler = MakeRecycler();
  EXPECT_FALSE(IsHeld(Use(*recycler)));
  EXPECT_TRUE(IsHeld(Use(*recycler)));
  const Block recycled = recycler->Allocate(kBytes);
  EXPECT_EQ(recycled.get()[kBytes - 1], std::byte{1});
  EXPECT_EQ(recycler->Allocate(kBytes).get()[kBytes - 1], std::byte{0});
}

TEST(BlockRecycler, AnotherSizeDisplacesWhatIsKept) {
  const auto recycler = MakeRecycler();
  Use(*recycler);
  std::byte* const kept = Use(*recycler);
  const Block other = recycler->Allocate(2 * kBytes);
  EXPECT_FALSE(IsHeld(kept));
}

TEST(BlockRecycler, WhatIsKeptExpiresWithoutAnotherCall) {
  const auto recycler = MakeRecycler(100ms);
  std::byte* kept = Use(*recycler);
  for (int i = 0; i < 100 && !IsHeld(kept); ++i) kept = Use(*recycler);
  ASSERT_TRUE(IsHeld(kept));
  for (int i = 0; i < 5000 && IsHeld(kept); ++i) std::this_thread::sleep_for(2ms);
  EXPECT_FALSE(IsHeld(kept));
}

TEST(BlockRecycler, ClosingFreesWhatIsKeptAndSparesWhatIsInUse) {
  auto recycler = MakeRecycler();
  const Block in_use = recycler->Allocate(kBytes);
  in_use.get()[kBytes - 1] = std::byte{7};
  Use(*recycler);
  std::byte* const kept = Use(*recycler);
  recycler->Close();
  EXPECT_FALSE(IsHeld(kept));
  recycler = nullptr;
  EXPECT_EQ(in_use.get()[kBytes - 1], std::byte{7});
}

}  // namespace
}  // namespace pocketpod
