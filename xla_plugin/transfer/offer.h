#ifndef XLA_PLUGIN_TRANSFER_OFFER_H_
#define XLA_PLUGIN_TRANSFER_OFFER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/transfer/manifest.h"

namespace pocketpod::transfer {

// A tile's values, which stay as they are for as long as `owner` lives.
struct Shard {
  const std::byte* data = nullptr;
  std::vector<int64_t> strides;  // The strides are in bytes.
  std::shared_ptr<const void> owner;
};

// A tree of arrays whose shards are provided from any thread, as they become ready.
class Offer {
 public:
  explicit Offer(Manifest manifest);

  const Manifest& manifest() const { return manifest_; }

  // Provides one shard, exactly once. `slot` is its index among the leaf's selected tiles.
  void Provide(size_t leaf, size_t slot, Shard shard);
  void Fail(const Status& error);

  // Returns nothing until all shards are provided or one has failed.
  std::optional<Status> outcome() const;

  // Sets the one callback that runs when the outcome is set. It never runs if that has happened.
  void OnOutcome(std::function<void()> callback);

  // Returns a provided shard. The outcome must be ok.
  const Shard& shard(size_t leaf, size_t slot) const { return shards_[first_shards_[leaf] + slot]; }

 private:
  void Settle(std::unique_lock<std::mutex> lock, const Status& outcome);

  Manifest manifest_;
  std::vector<size_t> first_shards_;

  mutable std::mutex mutex_;
  std::vector<Shard> shards_;
  size_t missing_ = 0;
  std::optional<Status> outcome_;
  std::function<void()> callback_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_OFFER_H_
