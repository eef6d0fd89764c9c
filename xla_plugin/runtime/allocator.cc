#include "xla_plugin/runtime/allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "xla_plugin/base/status.h"

namespace pocketpod {

Block Allocator::Allocate(size_t bytes) {
  if (bytes < kLargeBytes) {
    // Aligning by hand takes one plain allocation. An aligned one is slow, and its reference count
    // would need a second.
    size_t room = bytes + kAlignment;
    auto owner = std::make_shared_for_overwrite<std::byte[]>(room);
    void* data = owner.get();
    return {std::move(owner), static_cast<std::byte*>(std::align(kAlignment, bytes, data, room))};
  }
  Mapping mapping = Take((bytes + kLargeBytes - 1) / kLargeBytes * kLargeBytes);
  const Unmap unmap = mapping.get_deleter();
  return {mapping.release(),
          [self = shared_from_this(), unmap](std::byte* data) { self->Keep({data, unmap}); }};
}

void Allocator::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

Allocator::Mapping Allocator::Take(size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    const auto kept =
        std::ranges::find(kept_, bytes, [](const Mapping& m) { return m.get_deleter().bytes; });
    if (kept != kept_.end()) {
      Mapping mapping = std::move(*kept);
      kept_.erase(kept);
      kept_bytes_ -= bytes;
      return mapping;
    }
  }
  machine_.Require(static_cast<int64_t>(bytes), "An array");
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw Error(
        Code::kResourceExhausted, "This machine has no room for an array of ", bytes,
        " bytes. pocketpod keeps the arrays of all its devices there, except with --mode dry.");
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), Unmap{bytes}};
}

void Allocator::Keep(Mapping mapping) {
  if (mapping.get_deleter().bytes > kMaxKeptBytes) return;
  const std::scoped_lock lock(mutex_);
  kept_bytes_ += mapping.get_deleter().bytes;
  kept_.push_back(std::move(mapping));
  for (; kept_bytes_ > kMaxKeptBytes; kept_.pop_front()) {
    kept_bytes_ -= kept_.front().get_deleter().bytes;
  }
}

}  // namespace pocketpod
