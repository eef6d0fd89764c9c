#include "xla_plugin/python/engine_array.h"

#include <pybind11/numpy.h>

#include <utility>

namespace pocketpod::python {

EngineArray::EngineArray(std::shared_ptr<const Ref> read, py::object array, ArraySpec port,
                         int64_t bytes, std::weak_ptr<const void> loan)
    : Contents(port.form),
      read_(std::move(read)),
      array_(read_->interpreter(), std::move(array), bytes),
      port_(std::move(port)),
      bytes_(bytes),
      loan_(std::move(loan)) {}

EngineArray::~EngineArray() {
  if (!loan_.expired()) array_.interpreter().Reclaim(loan_, bytes_);
}

View EngineArray::Map(int piece) const {
  if (!port_.tiling) return Read(piece);
  const std::shared_ptr<const View> whole = ReadWhole();
  return {port_.tiling->Tile(*whole, *port_.shape, piece), whole,
          whole->in_place && !port_.tiling->has_replicas()};
}

View EngineArray::Read(int piece) const {
  View view;
  Interpreter& python = array_.interpreter();
  const auto map = [&] {
    const py::tuple read = Invoke(*read_, *array_, py::int_(piece));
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
