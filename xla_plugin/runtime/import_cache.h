#ifndef XLA_PLUGIN_RUNTIME_IMPORT_CACHE_H_
#define XLA_PLUGIN_RUNTIME_IMPORT_CACHE_H_

#include <memory>
#include <mutex>
#include <utility>

#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// Caches the engine array that a set of buffers was imported as, so that passing them to programs
// repeatedly costs one import. The buffers own the cache jointly.
class ImportCache {
 public:
  explicit ImportCache(ArrayLayoutId layout_id) : layout_id_(layout_id) {}

  ArrayLayoutId layout_id() const { return layout_id_; }

  std::shared_ptr<const Contents> array() const {
    const std::scoped_lock lock(mutex_);
    return array_;
  }

  void Store(std::shared_ptr<const Contents> array) {
    const std::scoped_lock lock(mutex_);
    if (!revoked_) array_.swap(array);
  }

  // Empties the cache for good when a buffer leaves it, as the array would keep its memory alive.
  void Revoke() {
    std::shared_ptr<const Contents> array;
    const std::scoped_lock lock(mutex_);
    revoked_ = true;
    array_.swap(array);
  }

 private:
  ArrayLayoutId layout_id_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Contents> array_;
  bool revoked_ = false;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_IMPORT_CACHE_H_
