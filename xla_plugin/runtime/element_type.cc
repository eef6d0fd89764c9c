#include "xla_plugin/runtime/element_type.h"

#include <array>

#include "xla_plugin/base/status.h"

namespace pocketpod {
namespace {

// The last type is newer than the headers of XLA that the build has.
constexpr auto kElementTypes = std::to_array<ElementTypeInfo>({
    {"pred", "bool", 8, 1, 1},
    {"s8", "int8", 8, 2, 2},
    {"s16", "int16", 16, 3, 3},
    {"s32", "int32", 32, 4, 4},
    {"s64", "int64", 64, 5, 5},
    {"u8", "uint8", 8, 6, 6},
    {"u16", "uint16", 16, 7, 7},
    {"u32", "uint32", 32, 8, 8},
    {"u64", "uint64", 64, 9, 9},
    {"f16", "float16", 16, 10, 10},
    {"f32", "float32", 32, 11, 11},
    {"f64", "float64", 64, 12, 12},
    {"bf16", "bfloat16", 16, 16, 13},
    {"c64", "complex64", 64, 15, 14},
    {"c128", "complex128", 128, 18, 15},
    {"f8e5m2", "float8_e5m2", 8, 19, 16},
    {"f8e4m3fn", "float8_e4m3fn", 8, 20, 17},
    {"f8e4m3b11fnuz", "float8_e4m3b11fnuz", 8, 23, 18},
    {"f8e5m2fnuz", "float8_e5m2fnuz", 8, 24, 19},
    {"f8e4m3fnuz", "float8_e4m3fnuz", 8, 25, 20},
    {"s4", "int4", 4, 21, 21},
    {"u4", "uint4", 4, 22, 22},
    {"token", "", 0, 17, 23},
    {"s2", "int2", 2, 26, 24},
    {"u2", "uint2", 2, 27, 25},
    {"f8e4m3", "float8_e4m3", 8, 28, 26},
    {"f8e3m4", "float8_e3m4", 8, 29, 27},
    {"f8e8m0fnu", "float8_e8m0fnu", 8, 33, 28},
    {"f4e2m1fn", "float4_e2m1fn", 4, 32, 29},
    {"s1", "int1", 1, 30, 30},
    {"u1", "uint1", 1, 31, 31},
    {"f6e2m3fn", "float6_e2m3fn", 6, 36, 32},
    {"f6e3m2fn", "float6_e3m2fn", 6, 35, 33},
    {"f8e5m3fnu", "float8_e5m3fnu", 8, 37, 34},
});

}  // namespace

std::span<const ElementTypeInfo> ElementTypes() { return kElementTypes; }

ElementType ElementType::Named(std::string_view name) {
  for (const ElementTypeInfo& info : kElementTypes) {
    if (info.name == name) return ElementType(info);
  }
  throw Error(Code::kUnimplemented, "pocketpod has no element type ", Quote(name), ".");
}

ElementType ElementType::FromPjrt(int pjrt_type) {
  for (const ElementTypeInfo& info : kElementTypes) {
    if (info.pjrt_type == pjrt_type) return ElementType(info);
  }
  throw Error(Code::kUnimplemented, "pocketpod has no element type number ", pjrt_type, ".");
}

}  // namespace pocketpod
