#include "xla_plugin/runtime/transfer_manager.h"

#include <algorithm>
#include <utility>

#include "xla_plugin/runtime/out_of_memory.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod {

TransferManager::TransferManager(Memory& memory, const std::vector<Shape>& shapes)
    : memory_(memory) {
  for (const Shape& shape : shapes) {
    RequireRoom(memory, shape);
    Slot& slot = slots_.emplace_back();
    slot.shape = std::make_shared<Shape>(shape);
    slot.block = memory.runtime().allocator().Allocate(shape.bytes());
    slot.buffer = std::make_unique<Buffer>(
        memory, slot.shape, ShardRef{Storage::InBlock(slot.block, shape, slot.ready)});
  }
}

TransferManager::~TransferManager() {
  for (const Slot& slot : slots_) {
    slot.ready->Set({Code::kAborted, "The transfer ended before this array had arrived."});
  }
}

size_t TransferManager::Checked(int index) const {
  if (index < 0 || std::cmp_greater_equal(index, slots_.size())) {
    throw Error(Code::kInvalidArgument, "There is no buffer ", index, " in a transfer of ",
                slots_.size(), ".");
  }
  return index;
}

std::unique_ptr<Buffer> TransferManager::Retrieve(int index) {
  Slot& slot = slots_[Checked(index)];
  const std::scoped_lock lock(mutex_);
  if (!slot.buffer) throw Error(Code::kFailedPrecondition, "Buffer ", index, " is already taken.");
  return std::move(slot.buffer);
}

void TransferManager::Write(int index, int64_t offset, std::span<const std::byte> bytes,
                            bool last) {
  Slot& slot = slots_[Checked(index)];
  const int64_t size = slot.shape->bytes();
  if (offset < 0 || offset > size || std::cmp_greater(bytes.size(), size - offset)) {
    throw Error(Code::kInvalidArgument, "Cannot write ", bytes.size(), " bytes at offset ", offset,
                " of ", slot.shape->ToString(), ", which has ", size, ".");
  }
  std::unique_lock lock(mutex_);
  if (slot.closed)
    throw Error(Code::kFailedPrecondition, "Buffer ", index, " is already complete.");
  slot.closed = last;
  ++slot.writers;
  lock.unlock();

  std::ranges::copy(bytes, slot.block.get() + offset);

  lock.lock();
  if (--slot.writers > 0 || !slot.closed) return;
  slot.block.reset();
  // Whoever waits for the buffer may destroy this manager as soon as it is set.
  const std::shared_ptr<Event> ready = slot.ready;
  lock.unlock();
  ready->Set();
}

void TransferManager::WriteAll(int index, const Shape& shape, const std::byte* data) {
  const Shape& wanted = this->shape(index);
  if (!shape.Matches(wanted)) {
    throw Error(Code::kInvalidArgument, "Buffer ", index, " is ", wanted.ToString(), ", not ",
                shape.ToString(), ".");
  }
  std::vector<std::byte> bytes(wanted.bytes());
  CopyToDense({data, shape.strides()}, wanted, bytes.data());
  Write(index, 0, bytes, /*last=*/true);
}

void TransferManager::Fail(int index, const Status& error) {
  if (error.ok()) throw Error(Code::kInvalidArgument, "Failing a buffer takes an error.");
  const std::shared_ptr<Event> ready = slots_[Checked(index)].ready;
  ready->Set(error);
}

}  // namespace pocketpod
