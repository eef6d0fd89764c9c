#include "xla_plugin/python/tiled_arrays.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/scoped_hooks.h"
#include "xla_plugin/runtime/tiles.h"

namespace pocketpod::python {
namespace {

// A smaller copy keeps the GIL, since it takes no longer than releasing and reacquiring it.
constexpr int64_t kLongCopyBytes = 1 << 16;

// Holds what the plugin needs of a pocketpod.compat.tiles.Plan.
struct Plan {
  explicit Plan(py::handle plan)
      : tiling(plan.attr("tiling").cast<std::shared_ptr<Tiling>>()),
        tile(ElementType::Named(plan.attr("element_type").cast<std::string>()),
             plan.attr("tile_dims").cast<std::vector<int64_t>>()),
        markers(plan.attr("markers")),
        uploads(py::len(plan.attr("at_markers"))) {}

  // Returns `put()`, during which an upload from a device's marker gets its shard of `storage`.
  py::object Redirect(const std::shared_ptr<Storage>& storage, const py::function& put) const {
    std::vector<ShardRef> shards;
    shards.reserve(tiling->tiles().size());
    for (int i = 0; i < std::ssize(tiling->tiles()); ++i) shards.push_back({storage, i});
    const ScopedUploadRedirect redirect(static_cast<const std::byte*>(markers.data()), shards);
    py::object array = put();
    if (redirect.redirect_count() != uploads) {
      throw Error(Code::kInternal, "This jaxlib uploads arrays in a new way. Upgrade pocketpod.");
    }
    return array;
  }

  std::shared_ptr<const Tiling> tiling;
  Shape tile;
  py::array markers;
  size_t uploads;
};

}  // namespace

py::object UploadTiles(Allocator& allocator, const py::sequence& shards, py::handle described,
                       const py::function& put) {
  const Plan plan(described);
  if (shards.size() != plan.tiling->tiles().size()) return py::none();
  const py::object dtype = described.attr("dtype");
  std::vector<View> views(shards.size());
  for (size_t i = 0; i < views.size(); ++i) {
    const py::object shard = shards[i];
    if (!py::isinstance<py::array>(shard)) return py::none();
    const auto values = py::reinterpret_borrow<py::array>(shard);
    if (!values.dtype().equal(dtype) ||
        !std::ranges::equal(plan.tile.dims(), std::span(values.shape(), values.ndim()))) {
      return py::none();
    }
    views[i].data = static_cast<const std::byte*>(values.data());
    views[i].strides.assign(values.strides(), values.strides() + values.ndim());
  }
  const Shape shape = plan.tiling->Whole(plan.tile);
  const auto copying = [&](const auto& work) {
    Status status;
    const auto caught = [&] { status = Catch(work); };
    shape.bytes() < kLongCopyBytes ? caught() : Interpreter::WithoutGil(caught);
    return status;
  };
  bool replicas_agree = false;
  ThrowIfError(copying([&] { replicas_agree = plan.tiling->ReplicasAgree(views, plan.tile); }));
  if (!replicas_agree) return py::none();

  // The buffers come first, so that an array that does not fit in HBM is never copied.
  const auto ready = std::make_shared<Event>();
  const auto storage = std::make_shared<Storage>(kPluginMemory, ready, ready);
  py::object array = plan.Redirect(storage, put);
  ready->Set(copying([&] {
    const ShardRef whole = {
        Storage::InBlock(plan.tiling->Join(views, plan.tile, allocator), shape)};
    storage->Place(std::make_unique<Tiles>(whole, plan.tiling, plan.tile));
  }));
  ThrowIfError(ready->status());
  return array;
}

py::object SplitArray(const py::function& is_ready, int slices, py::handle described,
                      const py::function& put) {
  const Plan plan(described);
  std::shared_ptr<Storage> storage;
  Memory* memory = nullptr;
  {
    const ScopedBufferCapture capture([&](const Buffer& buffer, int /*device_id*/) {
      memory = &buffer.memory();
      if (!storage) Catch([&] { storage = Split(buffer, plan.tiling, plan.tile); });
    });
    is_ready();
  }
  const int64_t slice_bytes = plan.tile.bytes_on_chip();
  if (!storage || !memory->account().HasRoom(slices * slice_bytes)) return py::none();
  {
    // On a pod, the slices are on the source's device before they go to their own.
    const auto tile = std::make_shared<const Shape>(plan.tile);
    std::deque<Buffer> held;
    for (int i = 0; i < slices; ++i) held.emplace_back(*memory, tile, ShardRef{storage});
  }
  return plan.Redirect(storage, put);
}

}  // namespace pocketpod::python
