#include "xla_plugin/python/engine_array.h"

#include <pybind11/numpy.h>

#include <utility>

namespace pocketpod::python {

EngineArray::EngineArray(std::shared_ptr<const Ref> read, py::object array, ArraySpec spec,
                         int64_t bytes, std::weak_ptr<const void> borrowed)
    : Contents(spec.layout_id),
      read_(std::move(read)),
      array_(read_->interpreter(), std::move(array), bytes),
      spec_(std::move(spec)),
      bytes_(bytes),
      borrowed_(std::move(borrowed)) {}

EngineArray::~EngineArray() {
  if (!borrowed_.expired()) array_.interpreter().Reclaim(borrowed_, bytes_);
}

View EngineArray::Map(int shard_index) const {
  if (!spec_.tiling) return Read(shard_index);
  const std::shared_ptr<const View> whole = ReadWhole();
  return {spec_.tiling->Tile(*whole, *spec_.shape, shard_index), whole,
          whole->in_place && !spec_.tiling->has_replicas()};
}

View EngineArray::Read(int shard_index) const {
  View view;
  Interpreter& python = array_.interpreter();
  const auto map = [&] {
    const py::tuple read = Invoke(*read_, *array_, py::int_(shard_index));
    const py::array values = read[0];
    view.data = static_cast<const std::byte*>(values.data());
    view.strides.assign(values.strides(), values.strides() + values.ndim());
    view.owner = std::make_shared<Ref>(python, values, values.nbytes());
    view.in_place = !read[1].cast<bool>();
  };
  python.Call(map, Interpreter::OnInterrupt::kRetry);
  return view;
}

std::shared_ptr<const View> EngineArray::ReadWhole() const {
  {
    const std::scoped_lock lock(mutex_);
    if (auto whole = whole_.lock()) return whole;
  }
  // Reading takes the GIL, which must not be waited for under the lock.
  auto whole = std::make_shared<const View>(Read(0));
  const std::scoped_lock lock(mutex_);
  whole_ = whole;
  return whole;
}

}  // namespace pocketpod::python
