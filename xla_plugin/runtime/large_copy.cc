#include "xla_plugin/runtime/large_copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#include "xla_plugin/base/status.h"

namespace pocketpod {
namespace {

// One long memcpy is no substitute, even on one core. On AMD's processors, glibc's runs at a third
// of the speed when the destination lies a few bytes further into its page than the source does,
// as NumPy's arrays do.
constexpr size_t kChunkBytes = size_t{2} << 20;

constexpr size_t kBytesPerThread = kLargeCopyBytes / 2;
constexpr size_t kMaxThreads = 8;

}  // namespace

void LargeCopy(std::byte* to, const std::byte* from, size_t bytes) {
  // The chunks end where the destination's huge pages do, so no two threads fault the same one in.
  const size_t skew = reinterpret_cast<uintptr_t>(to) % kChunkBytes;
  // The caller may not have asked for huge pages. Only pages that are written whole get them here.
  const size_t head = (kChunkBytes - skew) % kChunkBytes;
  if (bytes >= head + kChunkBytes) {
    madvise(to + head, (bytes - head) / kChunkBytes * kChunkBytes, MADV_HUGEPAGE);
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    while (true) {
      const size_t edge = next.fetch_add(kChunkBytes);
      const size_t start = std::max(edge, skew) - skew;
      if (start >= bytes) return;
      std::memcpy(to + start, from + start, std::min(edge + kChunkBytes - skew, bytes) - start);
    }
  };
  const size_t cores = std::thread::hardware_concurrency();
  const size_t threads = std::min({cores, bytes / kBytesPerThread, kMaxThreads});
  std::vector<std::jthread> helpers;
  Catch([&] {  // If no thread can be started, this one copies the rest.
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  });
  work();
}

}  // namespace pocketpod
