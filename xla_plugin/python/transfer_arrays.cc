#include "xla_plugin/python/transfer_arrays.h"

#include <algorithm>
#include <utility>

#include "xla_plugin/hosts/provide_shard.h"
#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/scoped_hooks.h"
#include "xla_plugin/runtime/strided.h"

namespace pocketpod::python {
namespace {

// A smaller copy keeps the GIL, since it takes no longer than releasing and reacquiring it.
constexpr int64_t kLongCopyBytes = 1 << 16;

Error IncompatibleJaxlib(std::string_view how) {
  return Error(Code::kInternal, "pocketpod.transfer does not fit this jaxlib, which ", how,
               " in a new way. Upgrade pocketpod.");
}

}  // namespace

transfer::Manifest Tree::ToManifest() const {
  transfer::Manifest manifest = {names, containers, {}, leaves};
  for (const std::shared_ptr<LeafSpec>& each : specs) manifest.specs.push_back(each->spec);
  return manifest;
}

Outgoing::Outgoing(std::shared_ptr<const Tree> tree, std::shared_ptr<Allocator> allocator)
    : tree_(std::move(tree)),
      allocator_(std::move(allocator)),
      offer_(std::make_shared<transfer::Offer>(tree_->ToManifest())) {}

void Outgoing::Share(const py::list& arrays, const py::function& is_ready) {
  for (size_t leaf = 0; leaf < arrays.size(); ++leaf) {
    const std::unordered_map<int, size_t>& slots = tree_->leaf(leaf).slot_of_device;
    if (slots.empty()) continue;
    std::vector<ShardRef> shards(slots.size());
    {
      const ScopedBufferCapture capture([&](const Buffer& buffer, int device_id) {
        const auto slot = slots.find(device_id);
        if (slot == slots.end() || shards[slot->second].storage) return;
        Catch([&] { shards[slot->second] = buffer.Share(); });
      });
      is_ready(arrays[leaf]);
    }
    for (size_t slot = 0; slot < shards.size(); ++slot) {
      if (!shards[slot].storage) throw IncompatibleJaxlib("asks whether an array is ready");
      hosts::ProvideWhenReady(offer_, leaf, slot, shards[slot]);
    }
  }
}

void Outgoing::Copy(size_t leaf, size_t slot, const py::array& values) {
  const LeafSpec& described = tree_->leaf(leaf);
  const Shape& tile = described.tile;
  if (slot >= described.spec.tiles.size() || values.itemsize() != tile.type().bytes() ||
      !std::ranges::equal(tile.dims(), std::span(values.shape(), values.ndim()))) {
    throw Error(Code::kInvalidArgument, "These values are no shard of ", tile.ToString(), ".");
  }
  const StridedArray source = {static_cast<const std::byte*>(values.data()),
                               {values.strides(), values.strides() + values.ndim()}};
  const Block block = allocator_->Allocate(tile.bytes());
  const auto copy = [&] { CopyToDense(source, tile, block.get()); };
  tile.bytes() < kLongCopyBytes ? copy() : Interpreter::WithoutGil(copy);
  offer_->Provide(leaf, slot, {block.get(), tile.strides(), block});
}

Incoming::Incoming(std::shared_ptr<const Tree> tree, BlockRecycler& memory)
    : tree_(std::move(tree)), promise_(ready_.get(), [ready = ready_](Event* /*same*/) {
        if (!ready->is_set()) ready->Set({Code::kCancelled, "The pull was never started."});
      }) {
  for (size_t leaf = 0; leaf < tree_->leaves.size(); ++leaf) {
    const Shape& tile = tree_->leaf(leaf).tile;
    const size_t count = tree_->leaf(leaf).spec.tiles.size();
    // All tiles of a leaf share one block, since only large blocks get huge pages.
    constexpr size_t kAlignment = Allocator::kAlignment;
    const size_t pitch = (tile.bytes() + kAlignment - 1) / kAlignment * kAlignment;
    const Block all = memory.Allocate(pitch * count);
    first_shards_.push_back(shards_.size());
    for (size_t slot = 0; slot < count; ++slot) {
      const Block block(all, all.get() + (slot * pitch));
      destination_.Add({block.get(), static_cast<size_t>(tile.bytes())}, block);
      shards_.push_back({Storage::InBlock(block, tile, ready_)});
    }
  }
}

transfer::Pull Incoming::ToPull(uint64_t uuid, std::optional<transfer::Duration> timeout) {
  return {uuid, tree_->ToManifest(), std::exchange(destination_, {}), timeout,
          [ready = std::move(promise_)](const Status& status) { ready->Set(status); }};
}

std::span<const ShardRef> Incoming::Shards(size_t leaf) const {
  return std::span(shards_).subspan(first_shards_.at(leaf), tree_->leaf(leaf).spec.tiles.size());
}

py::list Incoming::RedirectUploads(const py::function& put, const py::list& plans) const {
  py::list arrays;
  for (size_t leaf = 0; leaf < tree_->leaves.size(); ++leaf) {
    const py::object plan = plans[tree_->leaves[leaf]];
    if (plan.is_none()) {
      arrays.append(plan);
      continue;
    }
    const auto [markers, devices, arguments] =
        plan.cast<std::tuple<py::array, size_t, py::tuple>>();
    const std::span<const ShardRef> shards = Shards(leaf);
    if (devices > shards.size()) {
      for (const ShardRef& shard : shards) shard.storage->TryShare();
    }
    const ScopedUploadRedirect redirect(static_cast<const std::byte*>(markers.data()), shards);
    PyObject* const array = PyObject_Call(put.ptr(), arguments.ptr(), nullptr);
    if (array == nullptr) throw py::error_already_set();
    arrays.append(py::reinterpret_steal<py::object>(array));
    if (redirect.redirect_count() != devices) throw IncompatibleJaxlib("uploads arrays");
  }
  return arrays;
}

bool Incoming::Wait(transfer::Duration timeout) const {
  Interpreter::WithoutGil([&] { ready_->WaitFor(timeout); });
  if (!ready_->is_set()) return false;
  ThrowIfError(ready_->status());
  return true;
}

HostView Incoming::Tile(size_t leaf, size_t slot) const {
  const std::span<const ShardRef> shards = Shards(leaf);
  if (!ready_->is_set() || slot >= shards.size()) {
    throw Error(Code::kFailedPrecondition, "That shard has not arrived.");
  }
  return {shards[slot].Map(), tree_->leaf(leaf).tile.bytes()};
}

}  // namespace pocketpod::python
