#include "xla_plugin/python/aliases.h"

#include <memory>
#include <utility>

#include "xla_plugin/runtime/handover.h"

namespace pocketpod::python {

std::map<int, HostView> ViewBuffers(Runtime& runtime, const py::function& is_ready) {
  std::map<int, std::pair<ShardRef, Shape>> seen;
  {
    const ScopedBufferCapture witness([&](const Buffer& buffer, int device_id) {
      Catch([&] { seen.try_emplace(device_id, buffer.window(), buffer.shape().WithLayout()); });
    });
    is_ready();
  }
  std::map<int, HostView> views;
  for (const auto& [device_id, piece] : seen) {
    const auto& [window, shape] = piece;
    ThrowIfError(runtime.AwaitInterruptibly(*window.storage->ready()));
    const View view =
        shape.bytes() > 0 ? Densify(window.Map(), shape, runtime.allocator()) : View();
    views[device_id] = {view, shape.bytes()};
  }
  return views;
}

py::object AdoptPieces(Interpreter& python, const std::vector<py::array>& pieces,
                       const std::string& element_type, const py::array& marks,
                       const py::function& put) {
  std::vector<ShardRef> windows;
  for (const py::array& piece : pieces) {
    const Shape shape(ElementType::Named(element_type),
                      {piece.shape(), piece.shape() + piece.ndim()});
    if ((piece.flags() & py::array::c_style) == 0 || piece.nbytes() != shape.bytes()) {
      throw Error(Code::kInvalidArgument, "These values are no dense ", shape.ToString(), ".");
    }
    auto* const data = static_cast<std::byte*>(const_cast<void*>(piece.data()));
    const Block block(std::make_shared<Ref>(python, piece, piece.nbytes()), data);
    windows.push_back({Storage::InBlock(block, shape)});
  }
  const ScopedUploadRedirect adoption(static_cast<const std::byte*>(marks.data()), windows);
  py::object array = put();
  if (adoption.claims() != windows.size()) {
    throw Error(Code::kInternal, "This jaxlib uploads arrays in a new way. Upgrade pocketpod.");
  }
  return array;
}

}  // namespace pocketpod::python
