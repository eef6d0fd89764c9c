#include "xla_plugin/runtime/block_recycler.h"

#include <sys/mman.h>

#include <algorithm>

#include "xla_plugin/base/status.h"

namespace pocketpod {

Block BlockRecycler::Allocate(size_t bytes) {
  if (bytes < Allocator::kLargeBytes) return allocator_->Allocate(bytes);
  std::unique_lock lock(mutex_);
  std::list<Dropped> freed = TakeExpired();
  const auto match = std::ranges::find(dropped_, bytes, &Dropped::bytes);
  const bool is_in_loop = match != dropped_.end();
  Block block;
  if (is_in_loop) {
    block = std::move(match->block);
    dropped_.erase(match);
  }
  // A fresh block evicts as many bytes of kept ones, so that keeping does not raise the peak.
  size_t displaced = 0;
  for (auto old = dropped_.begin(); !block && displaced < bytes && old != dropped_.end(); ++old) {
    if (!old->block) continue;
    displaced += old->bytes;
    freed.push_back({old->bytes, old->expiry, std::move(old->block)});
  }
  lock.unlock();
  freed.clear();
  if (!block) block = allocator_->Allocate(bytes);

  std::byte* const data = block.get();
  return {data, [recycler = weak_from_this(), block = std::move(block), bytes,
                 is_in_loop](std::byte* /*data*/) mutable {
            if (!is_in_loop) block = nullptr;
            // A forked child has no thread that would free the block, and may find the lock taken.
            if (const auto self = recycler.lock(); self && self->pid_ == getpid()) {
              Catch([&] { self->NoteDropped(bytes, std::move(block)); });
            }
            block = nullptr;
          }};
}

void BlockRecycler::NoteDropped(size_t bytes, Block block) {
  // The pages count as available from here on. Advising only part of a huge page would split it.
  if (block) madvise(block.get(), bytes - (bytes % Allocator::kLargeBytes), MADV_FREE);
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  if (block && !thread_.joinable()) thread_ = std::jthread([this] { FreeOnExpiry(); });
  if (dropped_.empty()) changed_.notify_one();
  dropped_.push_back({bytes, Clock::now() + keep_for_, std::move(block)});
}

void BlockRecycler::FreeOnExpiry() {
  std::unique_lock lock(mutex_);
  while (!is_closed_) {
    if (dropped_.empty()) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, Clock::time_point(dropped_.front().expiry));
    }
    std::list<Dropped> expired = TakeExpired();
    lock.unlock();
    expired.clear();
    lock.lock();
  }
}

std::list<BlockRecycler::Dropped> BlockRecycler::TakeExpired() {
  const auto fresh = std::ranges::upper_bound(dropped_, Clock::now(), {}, &Dropped::expiry);
  std::list<Dropped> expired;
  expired.splice(expired.end(), dropped_, dropped_.begin(), fresh);
  return expired;
}

void BlockRecycler::Close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_one();
  const std::list<Dropped> freed = std::exchange(dropped_, {});
  const std::jthread ending = std::move(thread_);
  lock.unlock();
}

}  // namespace pocketpod
