#include "xla_plugin/runtime/address_index.h"

namespace pocketpod {

void AddressIndex::Add(const void* address, const Shape& shape, const ShardRef& shard) {
  const std::scoped_lock lock(mutex_);
  if (entries_.size() >= sweep_at_) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    sweep_at_ = (2 * entries_.size()) + 64;
  }
  entries_.insert_or_assign(address, Entry{shard.storage, shard.index, shape});
}

ShardRef AddressIndex::Find(const void* address, const Shape& shape) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || entry->second.shape != shape) return {};
  return {entry->second.storage.lock(), entry->second.shard_index};
}

}  // namespace pocketpod
