#include "xla_plugin/transfer/offer.h"

#include <utility>

namespace pocketpod::transfer {

Offer::Offer(Manifest manifest) : manifest_(std::move(manifest)) {
  Validate(manifest_);
  for (size_t leaf = 0; leaf < manifest_.leaves.size(); ++leaf) {
    first_shards_.push_back(missing_);
    missing_ += manifest_.leaf(leaf).tiles.size();
  }
  shards_.resize(missing_);
  if (missing_ == 0) outcome_ = Status();
}

void Offer::Provide(size_t leaf, size_t slot, Shard shard) {
  std::unique_lock lock(mutex_);
  shards_[first_shards_[leaf] + slot] = std::move(shard);
  if (--missing_ == 0) Settle(std::move(lock), {});
}

void Offer::Fail(const Status& error) { Settle(std::unique_lock(mutex_), error); }

void Offer::Settle(std::unique_lock<std::mutex> lock, const Status& outcome) {
  if (outcome_) return;
  outcome_ = outcome;
  const std::function<void()> callback = std::exchange(callback_, nullptr);
  lock.unlock();
  if (callback) callback();
}

std::optional<Status> Offer::outcome() const {
  const std::scoped_lock lock(mutex_);
  return outcome_;
}

void Offer::OnOutcome(std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  callback_ = std::move(callback);
}

}  // namespace pocketpod::transfer
