#include "xla_plugin/runtime/strided.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "xla_plugin/base/testing.h"

namespace pocketpod {
namespace {

// Copies one element at a time, straight from the definition of strides.
std::vector<std::byte> CopyByIndex(const StridedArray& array, const Shape& shape) {
  std::vector<std::byte> dense(shape.bytes());
  const int64_t width = shape.type().bytes();
  for (int64_t element = 0; element * width < shape.bytes(); ++element) {
    int64_t rest = element;
    int64_t offset = 0;
    for (const int64_t dim : shape.minor_to_major()) {
      offset += rest % shape.dims()[dim] * array.strides[dim];
      rest /= shape.dims()[dim];
    }
    std::copy_n(array.data + offset, width, &dense[element * width]);
  }
  return dense;
}

TEST(Strided, CopiesAndComparesAnyStridesIntoAnyLayout) {
  std::mt19937 random(7);
  std::vector<std::byte> memory(1 << 16);
  std::ranges::generate(memory, [&] { return static_cast<std::byte>(random()); });
  const std::vector<const char*> types = {"s4", "bf16", "f32", "c128"};
  for (int i = 0; i < 2000; ++i) {
    std::vector<int64_t> dims(random() % 4);
    std::ranges::generate(dims, [&] { return random() % 5; });
    std::vector<int64_t> order(dims.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    const Shape shape(ElementType::Named(types[random() % 4]), dims, order);
    StridedArray array = {&memory[memory.size() / 2], shape.strides()};
    for (int64_t& stride : array.strides) stride *= static_cast<int64_t>(random() % 4) - 1;

    std::vector<std::byte> dense(shape.bytes());
    CopyToDense(array, shape, dense.data());
    ASSERT_EQ(dense, CopyByIndex(array, shape)) << shape.ToString();
    const StridedArray copy = {dense.data(), shape.strides()};
    ASSERT_TRUE(Equals(array, copy, shape));
    if (dense.empty()) continue;
    dense[random() % dense.size()] ^= std::byte{1};
    ASSERT_FALSE(Equals(copy, array, shape));
  }
}

TEST(Shape, RefusesWhatNoArrayCanBe) {
  const ElementType f32 = ElementType::Named("f32");
  EXPECT_ERROR(Shape(f32, {2, -1}), Code::kInvalidArgument, "f32[2,-1]");
  EXPECT_ERROR(Shape(f32, {0, INT64_MAX / 2, 4}), Code::kInvalidArgument, "No array");
  EXPECT_ERROR(Shape(f32, {2, 3}, {0, 0}), Code::kInvalidArgument, "each dimension once");
  EXPECT_ERROR(ElementType::Named("f24"), Code::kUnimplemented, "'f24'");
}

}  // namespace
}  // namespace pocketpod
