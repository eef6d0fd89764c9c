#include "xla_plugin/runtime/client.h"

#include <cstring>
#include <utility>

#include "xla_plugin/runtime/handover.h"
#include "xla_plugin/runtime/upload_batch.h"

namespace pocketpod {
namespace {

// Below this, looking for a replica costs more than storing it.
constexpr int64_t kMinSharedUploadBytes = 1024;

std::unique_ptr<Buffer> MakeBuffer(Memory& memory, const Shape& shape, Window window) {
  // The pieces of an array come one after another, and can share their shape.
  thread_local std::shared_ptr<const Shape> latest;
  if (!latest || *latest != shape) latest = std::make_shared<Shape>(shape);
  return std::make_unique<Buffer>(memory, latest, std::move(window));
}

}  // namespace

Client::Client(Runtime& runtime, std::shared_ptr<const Topology> topology,
               std::optional<int64_t> hbm_limit)
    : runtime_(runtime), topology_(std::move(topology)) {
  int index = 0;
  for (const Site& site : topology_->sites()) {
    memories_.emplace_back(runtime, index, MemoryKind::kDevice, hbm_limit);
    memories_.emplace_back(runtime, index, MemoryKind::kPinnedHost, std::nullopt);
    memories_.emplace_back(runtime, index, MemoryKind::kUnpinnedHost, std::nullopt);
    index_of_id_[site.id] = index++;
  }
}

int Client::IndexOfDevice(int id) const {
  const auto found = index_of_id_.find(id);
  if (found == index_of_id_.end()) {
    throw Error(Code::kInvalidArgument, topology_->Describe(), " has no device with id ", id, ".");
  }
  return found->second;
}

std::unique_ptr<Buffer> Client::Upload(const StridedArray& array, const Shape& shape,
                                       Memory& memory) {
  if (const Window* adopted = Adoption::Claim(array.data))
    return MakeBuffer(memory, shape, *adopted);
  UploadBatch* batch = UploadBatch::Covering(array.data);
  if (batch == nullptr) return MakeBuffer(memory, shape, Store(array, shape));
  Window& window = batch->WindowOf(array, shape);
  if (!window.storage || !window.storage->TryShare()) window = Store(array, shape);
  return MakeBuffer(memory, shape, window);
}

Window Client::Store(const StridedArray& array, const Shape& shape) {
  const bool shareable = shape.bytes() >= kMinSharedUploadBytes;
  // The address is only a hint: its owner may have written to it since.
  Window window = shareable ? uploads_.Find(array.data, shape) : Window();
  if (window.storage && Equals(array, window.Map(), shape) && window.storage->TryShare()) {
    return window;
  }
  const Block block = runtime_.allocator().Allocate(shape.bytes());
  CopyToDense(array, shape, block.get());
  window = {Storage::InBlock(block, shape)};
  if (shareable) uploads_.Add(array.data, shape, window);
  return window;
}

std::unique_ptr<Buffer> Client::Zeros(const Shape& shape, Memory& memory) {
  const Block block = runtime_.allocator().Allocate(shape.bytes());
  std::memset(block.get(), 0, shape.bytes());
  return MakeBuffer(memory, shape, {Storage::InBlock(block, shape)});
}

std::unique_ptr<Buffer> Client::Poisoned(const Status& error, const Shape& shape, Memory& memory) {
  if (error.ok()) throw Error(Code::kInvalidArgument, "An error buffer needs an error.");
  return MakeBuffer(memory, shape, {Storage::InBlock(nullptr, shape, Event::Finished(error))});
}

}  // namespace pocketpod
