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

// One device's array: a shape, a memory that is charged for it, and a window onto storage.
// All methods are thread-safe.
class Buffer {
 public:
  // Whoever makes one must have seen to it that `memory` has room.
  Buffer(Memory& memory, std::shared_ptr<const Shape> shape, ShardRef shard);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { Delete(); }

  Memory& memory() const { return memory_; }
  const Shape& shape() const { return *shape_; }

  // Throws if the buffer is deleted.
  ShardRef shard() const;

  // Set when the values are there, with the error of whatever failed to produce them.
  std::shared_ptr<Event> ready() const;

  // Gives up the storage. Reads, copies and launches that are under way keep their own hold.
  void Delete();
  bool is_deleted() const;

  // These share the storage, ready or not. Only an exposed buffer's values are really copied.
  ShardRef Share() const;
  std::unique_ptr<Buffer> CopyTo(Memory& memory) const;

  // Once the values are ready, writes them to `out` in the layout of `host_shape`.
  std::shared_ptr<Event> Read(const Shape& host_shape, std::span<std::byte> out) const;

  // Likewise for a range of the bytes that the buffer's own layout gives.
  std::shared_ptr<Event> ReadRaw(int64_t offset, std::span<std::byte> out) const;

  // Waits for the values and gives their address, which is dense, is no other array's, and stays
  // the same until the buffer is deleted.
  View Expose();

  // While a buffer has external references, its memory is neither freed nor reused.
  void AddExternalReference();
  void RemoveExternalReference();

  // The import that `buffers`, one for each device, have in common in this order and `form`. If
  // they have none, they leave the ones that they had and get a new one.
  static std::shared_ptr<ImportCache> SharedImportCache(std::span<Buffer* const> buffers,
                                                        ArrayLayoutId layout_id);

 private:
  void LeaveImportCache();  // Needs the lock.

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
