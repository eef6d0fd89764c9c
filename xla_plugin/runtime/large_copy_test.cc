#include "xla_plugin/runtime/large_copy.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <string>

namespace pocketpod {
namespace {

TEST(LargeCopy, WritesWhatMemcpyWritesWhereverThePagesEnd) {
  constexpr size_t kPage = size_t{2} << 20;
  std::string source = "A text whose length is odd.";
  while (source.size() < kLargeCopyBytes + kPage) source += source;
  for (const size_t skew : {size_t{0}, size_t{16}, kPage - 1}) {
    for (const size_t bytes : {size_t{0}, size_t{5}, kLargeCopyBytes, kLargeCopyBytes + 77}) {
      std::string copy(bytes + (3 * kPage), '-');
      std::string expected = copy;
      const size_t at = kPage - (reinterpret_cast<uintptr_t>(copy.data()) % kPage) + skew;
      std::memcpy(&expected[at], source.data(), bytes);
      LargeCopy(reinterpret_cast<std::byte*>(&copy[at]),
                reinterpret_cast<const std::byte*>(source.data()), bytes);
      EXPECT_TRUE(copy == expected) << bytes << " bytes at " << skew;
    }
  }
}

}  // namespace
}  // namespace pocketpod
