#include "xla_plugin/runtime/memory.h"

#include <algorithm>
#include <utility>

#include "xla_plugin/base/status.h"

namespace pocketpod {

MemoryKind MemoryKindNamed(std::string_view name) {
  const auto* known = std::ranges::find(kMemoryKindNames, name);
  if (known == kMemoryKindNames.end()) {
    throw Error(Code::kInvalidArgument, "There is no memory kind ", Quote(name), ". Use one of ",
                StrJoin(kMemoryKindNames, ", "), ".");
  }
  return static_cast<MemoryKind>(known - kMemoryKindNames.begin());
}

int64_t MemoryAccount::array_bytes() const {
  const std::scoped_lock lock(mutex_);
  return stats_.bytes_in_use;
}

int64_t MemoryAccount::Charge(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  stats_.bytes_in_use += bytes;
  stats_.peak_bytes_in_use = std::max(stats_.peak_bytes_in_use, stats_.bytes_in_use);
  stats_.largest_alloc_size = std::max(stats_.largest_alloc_size, bytes);
  ++stats_.num_allocs;
  return stats_.bytes_in_use;
}

void MemoryAccount::Release(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  stats_.bytes_in_use -= bytes;
}

void MemoryAccount::ChargeUntil(int64_t bytes, std::shared_ptr<Event> end) {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes_in_use = std::max(stats_.peak_bytes_in_use, stats_.bytes_in_use + bytes);
  temporaries_.Add(bytes, std::move(end));
}

void MemoryAccount::ResetPeak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes_in_use = stats_.bytes_in_use;
  stats_.largest_alloc_size = 0;
  stats_.num_allocs = 0;
}

MemoryStats MemoryAccount::stats() const {
  const std::scoped_lock lock(mutex_);
  MemoryStats stats = stats_;
  // On a TPU, arrays made after a still-running program would have waited for its memory.
  stats.bytes_in_use =
      std::min(stats.bytes_in_use + temporaries_.Largest(), stats.peak_bytes_in_use);
  return stats;
}

}  // namespace pocketpod
