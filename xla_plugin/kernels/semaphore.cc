#include "xla_plugin/kernels/semaphore.h"

#include <algorithm>

namespace pocketpod::kernels {

void DmaEnds::Add(std::shared_ptr<const DmaEnd> end) {
  while (!ends_.empty() && ends_.front()->is_awaited) ends_.pop_front();
  ends_.push_back(std::move(end));
}

const DmaEnd* DmaEnds::FindInFlight(const View& view, bool is_remote) {
  std::erase_if(ends_, [](const auto& end) { return end->is_awaited; });
  if (ends_.empty()) return nullptr;
  const Footprint footprint(view);
  const auto found = std::ranges::find_if(ends_, [&](const auto& end) {
    const bool has_arrived = end->destination && end->destination->is_awaited;
    return !(is_remote && has_arrived) && end->footprint.Overlaps(footprint);
  });
  return found == ends_.end() ? nullptr : found->get();
}

void Semaphore::Signal(int64_t amount, const Place& place) {
  added_ += amount;
  last_signal_ = place;
}

void Semaphore::Guard(std::shared_ptr<DmaEnd> end) {
  guarded_.emplace_back(added_, std::move(end));
}

bool Semaphore::TryTake(int64_t amount) {
  if (count() < amount) return false;
  taken_ += amount;
  for (; !guarded_.empty() && guarded_.front().first <= taken_; guarded_.pop_front()) {
    guarded_.front().second->is_awaited = true;
  }
  return true;
}

const DmaEnd* Semaphore::FirstInFlight() const {
  return guarded_.empty() ? nullptr : guarded_.front().second.get();
}

}  // namespace pocketpod::kernels
