#ifndef XLA_PLUGIN_RUNTIME_TRANSFER_MANAGER_H_
#define XLA_PLUGIN_RUNTIME_TRANSFER_MANAGER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/memory.h"

namespace pocketpod {

// Makes buffers that can be used at once, and fills them later, a range of bytes at a time and
// from any thread.
class TransferManager {
 public:
  TransferManager(Memory& memory, const std::vector<Shape>& shapes);
  TransferManager(const TransferManager&) = delete;
  TransferManager& operator=(const TransferManager&) = delete;

  // Fails the buffers that are still incomplete, so that nothing waits for them forever.
  ~TransferManager();

  Memory& memory() const { return memory_; }
  size_t size() const { return slots_.size(); }
  const Shape& shape(int index) const { return *slots_[Checked(index)].shape; }

  // Hands a buffer over to the caller. Each index can be retrieved once.
  std::unique_ptr<Buffer> Retrieve(int index);

  // The buffer becomes ready when the `last` write and all that began before it have ended.
  void Write(int index, int64_t offset, std::span<const std::byte> bytes, bool last);

  // Writes a whole array, which is dense in a layout of its own.
  void WriteAll(int index, const Shape& shape, const std::byte* data);

  void Fail(int index, const Status& error);

 private:
  struct Slot {
    std::shared_ptr<const Shape> shape;
    Block block;
    std::shared_ptr<Event> ready = std::make_shared<Event>();
    std::unique_ptr<Buffer> buffer;
    int writers = 0;
    bool closed = false;
  };

  size_t Checked(int index) const;

  Memory& memory_;
  std::mutex mutex_;
  std::vector<Slot> slots_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_TRANSFER_MANAGER_H_
