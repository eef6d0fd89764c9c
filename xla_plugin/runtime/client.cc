#include "xla_plugin/runtime/client.h"

#include <cstring>
#include <utility>

#include "xla_plugin/runtime/handover.h"
#include "xla_plugin/runtime/shortage.h"
#include "xla_plugin/runtime/uncomputed.h"
#include "xla_plugin/runtime/upload_batch.h"

namespace pocketpod {
namespace {

// Below this, looking for a replica costs more than storing it.
constexpr int64_t kMinSharedUploadBytes = 1024;

std::unique_ptr<Buffer> MakeBuffer(Memory& memory, const Shape& shape, ShardRef window) {
  // The pieces of an array come one after another, and can share their shape.
  thread_local std::shared_ptr<const Shape> latest;
  if (!latest || *latest != shape) latest = std::make_shared<Shape>(shape);
  return std::make_unique<Buffer>(memory, latest, std::move(window));
}

}  // namespace

Client::Client(Runtime& runtime, std::shared_ptr<const Topology> topology, const Limits& limits)
    : runtime_(runtime), topology_(std::move(topology)), limits_(limits), turns_(runtime.turns()) {
  const int devices = static_cast<int>(topology_->sites().size());
  const int hosts = turns_ ? turns_->hosts().count() : 1;
  if (devices % hosts != 0) {
    throw Error(Code::kInvalidArgument, hosts, " processes cannot share the ", devices,
                " devices of ", topology_->Describe(), ".");
  }
  share_ = Share::Of(turns_ ? turns_->hosts().self() : 0, hosts, devices);
  int index = 0;
  for (const Site& site : topology_->sites()) {
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kDevice, limits.hbm_bytes);
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kPinnedHost, std::nullopt);
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kUnpinnedHost, std::nullopt);
    index_of_id_[site.id] = index++;
  }
}

LaunchSequencer& Client::turns() const {
  if (!turns_) throw Error(Code::kFailedPrecondition, "This process has the pod to itself.");
  return *turns_;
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
  RequireRoom(memory, shape);
  if (const ShardRef* adopted = ScopedUploadRedirect::Claim(array.data)) {
    return MakeBuffer(memory, shape, *adopted);
  }
  const bool is_of_large = array.data == UncomputedElement(/*is_large=*/true);
  if (is_of_large || array.data == UncomputedElement(/*is_large=*/false) || IsTooBigToKeep(shape)) {
    return MakeBuffer(memory, shape, UncomputedWindow(shape, is_of_large));
  }
  UploadBatch* batch = UploadBatch::Covering(array.data);
  if (batch == nullptr) return MakeBuffer(memory, shape, Store(array, shape));
  ShardRef& window = batch->WindowOf(array, shape);
  if (!window.storage || !window.storage->TryShare()) window = Store(array, shape);
  return MakeBuffer(memory, shape, window);
}

bool Client::IsTooBigToKeep(const Shape& shape) const {
  return limits_.dry_bytes && shape.bytes() > *limits_.dry_bytes;
}

ShardRef Client::UncomputedWindow(const Shape& shape, bool is_part_of_large) {
  auto storage = std::make_shared<Storage>(kUncomputed, Event::Finished(), Event::Finished());
  storage->Place(std::make_unique<Uncomputed>(runtime_.engine(), shape.dims().size(),
                                              is_part_of_large || shape.bytes() > kMaxSmallBytes));
  return {storage};
}

ShardRef Client::Store(const StridedArray& array, const Shape& shape) {
  const bool shareable = shape.bytes() >= kMinSharedUploadBytes;
  // The address is only a hint: its owner may have written to it since.
  ShardRef window = shareable ? uploads_.Find(array.data, shape) : ShardRef();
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
  RequireRoom(memory, shape);
  if (IsTooBigToKeep(shape)) return MakeBuffer(memory, shape, UncomputedWindow(shape));
  const Block block = runtime_.allocator().Allocate(shape.bytes());
  std::memset(block.get(), 0, shape.bytes());
  return MakeBuffer(memory, shape, {Storage::InBlock(block, shape)});
}

std::unique_ptr<Buffer> Client::Poisoned(const Status& error, const Shape& shape, Memory& memory) {
  if (error.ok()) throw Error(Code::kInvalidArgument, "An error buffer needs an error.");
  return MakeBuffer(memory, shape, {Storage::InBlock(nullptr, shape, Event::Finished(error))});
}

void Client::Send(std::span<const Buffer* const> buffers, int to_device) {
  const auto sites = topology_->sites();
  const int from_device = buffers.front()->memory().device_index();
  CrossHostTransfer shipment = {
      share_.OwnerOf(to_device), sites[from_device].id, sites[to_device].id, {}};
  std::vector<ShardRef> windows;
  for (const Buffer* buffer : buffers) {
    shipment.shapes.push_back(buffer->shape());
    windows.push_back(buffer->Share());
  }
  turns().hosts().Send(shipment, windows);
}

std::vector<std::unique_ptr<Buffer>> Client::Receive(std::vector<Shape> shapes, int from_device,
                                                     Memory& memory) {
  const auto sites = topology_->sites();
  const CrossHostTransfer shipment = {share_.OwnerOf(from_device), sites[from_device].id,
                                      sites[memory.device_index()].id, std::move(shapes)};
  std::vector<ShardRef> windows = turns().hosts().Receive(shipment);
  std::vector<std::unique_ptr<Buffer>> buffers;
  buffers.reserve(windows.size());
  for (size_t i = 0; i < windows.size(); ++i) {
    // Only now, or this host would fall out of step with the sender.
    RequireRoom(memory, shipment.shapes[i]);
    buffers.push_back(MakeBuffer(memory, shipment.shapes[i], std::move(windows[i])));
  }
  return buffers;
}

}  // namespace pocketpod
