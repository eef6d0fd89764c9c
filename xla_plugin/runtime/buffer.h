#ifndef XLA_PLUGIN_RUNTIME_BUFFER_H_
#define XLA_PLUGIN_RUNTIME_BUFFER_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/import_cache.h"
#include "xla_plugin/runtime/memory.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// One device's array: a shape, a memory that is charged for it, and a reference to its shard of a
// Storage. All methods are thread-safe.
class Buffer {
 public:
  // The caller must have checked that `memory` has room.
  Buffer(Memory& memory, std::shared_ptr<const Shape> shape, ShardRef shard);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { Delete(); }

  Memory& memory() const { return memory_; }
  const Shape& shape() const { return *shape_; }

  // Throws if the buffer is deleted.
  ShardRef shard() const;

  // Returns an event that is set when the values are ready, or with the error that prevented them.
  std::shared_ptr<Event> ready() const;

  // Releases the storage. Reads, copies and launches in progress keep their own references.
  void Delete();
  bool is_deleted() const;

  // Share and CopyTo alias the storage, ready or not. They copy only an exposed buffer's values.
  ShardRef Share() const;
  std::unique_ptr<Buffer> CopyTo(Memory& memory) const;

  // Once the values are ready, writes them to `out` in the layout of `host_shape`.
  std::shared_ptr<Event> Read(const Shape& host_shape, std::span<std::byte> out) const;

  // Like Read, but for a range of the bytes in the buffer's own layout.
  std::shared_ptr<Event> ReadRaw(int64_t offset, std::span<std::byte> out) const;

  // Waits for the values and returns a view of them. Its memory is dense, belongs to no other
  // array, and keeps its address until the buffer is deleted.
  View Expose();

  // While a buffer has external references, its memory is neither freed nor reused.
  void AddExternalReference();
  void RemoveExternalReference();

  // Returns the cache that `buffers`, one for each device, share in this order and for `layout_id`.
  // If they share none, they leave their old caches and get a new one.
  static std::shared_ptr<ImportCache> SharedImportCache(std::span<Buffer* const> buffers,
                                                        ArrayLayoutId layout_id);

 private:
  void LeaveImportCache();  // Requires the lock.

  Memory& memory_;
  std::shared_ptr<const Shape> shape_;

  mutable std::mutex mutex_;
  ShardRef shard_;
  std::shared_ptr<ImportCache> import_cache_;
  size_t import_cache_position_ = 0;
  std::vector<View> external_references_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_BUFFER_H_
