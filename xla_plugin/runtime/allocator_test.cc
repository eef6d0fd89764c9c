#include "xla_plugin/runtime/allocator.h"

#include <gtest/gtest.h>

#include <memory>

#include "xla_plugin/base/testing.h"

namespace pocketpod {
namespace {

TEST(Allocator, AlignsEveryBlock) {
  const auto allocator = std::make_shared<Allocator>();
  for (const size_t bytes : {size_t{0}, size_t{1}, size_t{1000}, Allocator::kLargeBytes + 1}) {
    const Block block = allocator->Allocate(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block.get()) % 64, 0) << bytes;
  }
}

TEST(Allocator, ReusesLargeBlocksUpToALimit) {
  const auto allocator = std::make_shared<Allocator>();
  // A fresh mapping reads as zero, and a reused one still has its mark.
  const auto comes_back = [&](size_t bytes) {
    *allocator->Allocate(bytes) = std::byte{1};
    return *allocator->Allocate(bytes) == std::byte{1};
  };
  EXPECT_TRUE(comes_back(Allocator::kLargeBytes));
  EXPECT_FALSE(comes_back(Allocator::kMaxKeptBytes + 1));
}

TEST(Allocator, ReportsAnImpossibleSize) {
  EXPECT_ERROR(std::make_shared<Allocator>()->Allocate(size_t{1} << 60), Code::kResourceExhausted,
               "--mode dry");
}

}  // namespace
}  // namespace pocketpod
