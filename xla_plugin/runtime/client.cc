#include "xla_plugin/runtime/client.h"

#include <cstring>
#include <utility>

#include "xla_plugin/runtime/out_of_memory.h"
#include "xla_plugin/runtime/scoped_hooks.h"
#include "xla_plugin/runtime/uncomputed.h"
#include "xla_plugin/runtime/upload_batch.h"

namespace pocketpod {
namespace {

// Below this size, looking for a replica costs more than storing it.
constexpr int64_t kMinSharedUploadBytes = 1024;

std::unique_ptr<Buffer> MakeBuffer(Memory& memory, const Shape& shape, ShardRef shard) {
  // The shards of an array are created one after another, so they can share one Shape.
  thread_local std::shared_ptr<const Shape> latest;
  if (!latest || *latest != shape) latest = std::make_shared<Shape>(shape);
  return std::make_unique<Buffer>(memory, latest, std::move(shard));
}

}  // namespace

Client::Client(Runtime& runtime, std::shared_ptr<const Topology> topology, const Limits& limits)
    : runtime_(runtime),
      topology_(std::move(topology)),
      limits_(limits),
      sequencer_(runtime.sequencer()) {
  const int devices = static_cast<int>(topology_->sites().size());
  const int hosts = sequencer_ ? sequencer_->hosts().count() : 1;
  if (devices % hosts != 0) {
    throw Error(Code::kInvalidArgument, hosts, " processes cannot share the ", devices,
                " devices of ", topology_->Describe(), ".");
  }
  ownership_ = DeviceOwnership::Of(sequencer_ ? sequencer_->hosts().self() : 0, hosts, devices);
  int index = 0;
  for (const Site& site : topology_->sites()) {
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kDevice, limits.hbm_bytes);
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kPinnedHost, std::nullopt);
    memories_.emplace_back(runtime, index, site.id, MemoryKind::kUnpinnedHost, std::nullopt);
    index_of_id_[site.id] = index++;
  }
}

LaunchSequencer& Client::sequencer() const {
  if (!sequencer_) throw Error(Code::kFailedPrecondition, "This process has the pod to itself.");
  return *sequencer_;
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
  if (const ShardRef* redirected = ScopedUploadRedirect::Redirect(array.data)) {
    return MakeBuffer(memory, shape, *redirected);
  }
  const bool is_of_large = array.data == UncomputedElement(/*is_large=*/true);
  if (is_of_large || array.data == UncomputedElement(/*is_large=*/false) || IsTooBigToKeep(shape)) {
    return MakeBuffer(memory, shape, UncomputedShard(shape, is_of_large));
  }
  UploadBatch* batch = UploadBatch::Covering(array.data);
  if (batch == nullptr) return MakeBuffer(memory, shape, Store(array, shape));
  ShardRef& shard = batch->ShardOf(array, shape);
  if (!shard.storage || !shard.storage->TryShare()) shard = Store(array, shape);
  return MakeBuffer(memory, shape, shard);
}

bool Client::IsTooBigToKeep(const Shape& shape) const {
  return limits_.dry_bytes && shape.bytes() > *limits_.dry_bytes;
}

ShardRef Client::UncomputedShard(const Shape& shape, bool is_part_of_large) {
  auto storage = std::make_shared<Storage>(kUncomputed, Event::Finished(), Event::Finished());
  storage->Place(std::make_unique<Uncomputed>(runtime_.engine(), shape.dims().size(),
                                              is_part_of_large || shape.bytes() > kMaxSmallBytes));
  return {storage};
}

ShardRef Client::Store(const StridedArray& array, const Shape& shape) {
  const bool shareable = shape.bytes() >= kMinSharedUploadBytes;
  // The address is only a hint: its owner may have written to it since.
  ShardRef shard = shareable ? uploads_.Find(array.data, shape) : ShardRef();
  if (shard.storage && Equals(array, shard.Map(), shape) && shard.storage->TryShare()) {
    return shard;
  }
  const Block block = runtime_.allocator().Allocate(shape.bytes());
  CopyToDense(array, shape, block.get());
  shard = {Storage::InBlock(block, shape)};
  if (shareable) uploads_.Add(array.data, shape, shard);
  return shard;
}

std::unique_ptr<Buffer> Client::Zeros(const Shape& shape, Memory& memory) {
  RequireRoom(memory, shape);
  if (IsTooBigToKeep(shape)) return MakeBuffer(memory, shape, UncomputedShard(shape));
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
  CrossHostTransfer spec = {
      ownership_.OwnerOf(to_device), sites[from_device].id, sites[to_device].id, {}};
  std::vector<ShardRef> shards;
  for (const Buffer* buffer : buffers) {
    spec.shapes.push_back(buffer->shape());
    shards.push_back(buffer->Share());
  }
  sequencer().hosts().Send(spec, shards);
}

std::vector<std::unique_ptr<Buffer>> Client::Receive(std::vector<Shape> shapes, int from_device,
                                                     Memory& memory) {
  const auto sites = topology_->sites();
  const CrossHostTransfer spec = {ownership_.OwnerOf(from_device), sites[from_device].id,
                                  sites[memory.device_index()].id, std::move(shapes)};
  std::vector<ShardRef> shards = sequencer().hosts().Receive(spec);
  std::vector<std::unique_ptr<Buffer>> buffers;
  buffers.reserve(shards.size());
  for (size_t i = 0; i < shards.size(); ++i) {
    // Checking before the Receive would leave this host out of step with the sender on failure.
    RequireRoom(memory, spec.shapes[i]);
    buffers.push_back(MakeBuffer(memory, spec.shapes[i], std::move(shards[i])));
  }
  return buffers;
}

}  // namespace pocketpod
