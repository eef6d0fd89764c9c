#ifndef XLA_PLUGIN_RUNTIME_ADDRESS_INDEX_H_
#define XLA_PLUGIN_RUNTIME_ADDRESS_INDEX_H_

#include <memory>
#include <mutex>
#include <unordered_map>

#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// Finds shards by the address of their data, without keeping them alive.
class AddressIndex {
 public:
  void Add(const void* address, const Shape& shape, const ShardRef& shard);

  // Returns the shard added last for `address`, if it has this shape and is alive. Otherwise the
  // result has no storage.
  ShardRef Find(const void* address, const Shape& shape) const;

 private:
  struct Entry {
    std::weak_ptr<Storage> storage;
    int shard_index;
    Shape shape;
  };

  mutable std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_ADDRESS_INDEX_H_
