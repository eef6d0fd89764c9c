#include "xla_plugin/c_api/shapes.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "xla_plugin/base/status.h"

namespace pocketpod::c_api {
namespace {

// XLA's names, in the order of PJRT_Buffer_Type. The last is newer than our headers.
constexpr auto kTypeNames = std::to_array<std::string_view>({
    "invalid",    "pred",   "s8",       "s16",           "s32",
    "s64",        "u8",     "u16",      "u32",           "u64",
    "f16",        "f32",    "f64",      "bf16",          "c64",
    "c128",       "f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f8e5m2fnuz",
    "f8e4m3fnuz", "s4",     "u4",       "token",         "s2",
    "u2",         "f8e4m3", "f8e3m4",   "f8e8m0fnu",     "f4e2m1fn",
    "s1",         "u1",     "f6e2m3fn", "f6e3m2fn",      "f8e5m3fnu",
});
static_assert(kTypeNames[PJRT_Buffer_Type_F6E3M2FN] == "f6e3m2fn");

}  // namespace

PJRT_Buffer_Type ToBufferType(ElementType type) {
  return static_cast<PJRT_Buffer_Type>(std::ranges::find(kTypeNames, type.name()) -
                                       kTypeNames.begin());
}

Shape ToShape(PJRT_Buffer_Type type, const int64_t* dims, size_t rank,
              const PJRT_Buffer_MemoryLayout* layout) {
  if (static_cast<size_t>(type) >= kTypeNames.size()) {
    throw Error(Code::kUnimplemented, "pocketpod has no element type number ", type, ".");
  }
  return WithLayout({ElementType::Named(kTypeNames[type]), {dims, dims + rank}}, layout);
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
