#include "xla_plugin/c_api/shapes.h"

#include "xla_plugin/base/status.h"

namespace pocketpod::c_api {

PJRT_Buffer_Type ToBufferType(ElementType type) {
  return static_cast<PJRT_Buffer_Type>(type.pjrt_type());
}

Shape ToShape(PJRT_Buffer_Type type, const int64_t* dims, size_t rank,
              const PJRT_Buffer_MemoryLayout* layout) {
  return WithLayout({ElementType::FromPjrt(static_cast<int>(type)), {dims, dims + rank}}, layout);
}

Shape WithLayout(Shape shape, const PJRT_Buffer_MemoryLayout* layout) {
  if (layout == nullptr) return shape;
  if (layout->type != PJRT_Buffer_MemoryLayout_Type_Tiled || layout->tiled.num_tiles > 0) {
    throw Error(Code::kUnimplemented, "A layout of ", shape.ToString(),
                " on pocketpod is an order of its dimensions, without tiles or strides.");
  }
  const int64_t* order = layout->tiled.minor_to_major;
  return shape.WithLayout({order, order + layout->tiled.minor_to_major_size});
}

}  // namespace pocketpod::c_api
