#include "xla_plugin/runtime/shape.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/padding.h"

namespace pocketpod {
namespace {

// XLA's primitive types and their widths in bits.
constexpr auto kElementTypes = std::to_array<std::pair<std::string_view, int>>({
    {"token", 0},      {"pred", 8},       {"s1", 1},        {"s2", 2},        {"s4", 4},
    {"s8", 8},         {"s16", 16},       {"s32", 32},      {"s64", 64},      {"u1", 1},
    {"u2", 2},         {"u4", 4},         {"u8", 8},        {"u16", 16},      {"u32", 32},
    {"u64", 64},       {"f16", 16},       {"bf16", 16},     {"f32", 32},      {"f64", 64},
    {"c64", 64},       {"c128", 128},     {"f4e2m1fn", 4},  {"f6e2m3fn", 6},  {"f6e3m2fn", 6},
    {"f8e3m4", 8},     {"f8e4m3", 8},     {"f8e4m3fn", 8},  {"f8e5m2", 8},    {"f8e4m3b11fnuz", 8},
    {"f8e4m3fnuz", 8}, {"f8e5m2fnuz", 8}, {"f8e8m0fnu", 8}, {"f8e5m3fnu", 8},
});

// Keeps every size and stride, in bits too, within 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 55;

}  // namespace

ElementType ElementType::Named(std::string_view name) {
  for (const auto& [known, bits] : kElementTypes) {
    if (known == name) return {known, bits};
  }
  throw Error(Code::kUnimplemented, "pocketpod has no element type ", Quote(name), ".");
}

Shape::Shape(ElementType type, std::vector<int64_t> dims, std::vector<int64_t> minor_to_major)
    : type_(type), dims_(std::move(dims)), minor_to_major_(dims_.size()) {
  int64_t extent = 1;
  for (const int64_t dim : dims_) {
    if (dim < 0 || dim > kMaxElements / extent) {
      throw Error(Code::kInvalidArgument, "No array can have the shape ", ToString(), ".");
    }
    extent *= std::max<int64_t>(dim, 1);
    elements_ *= dim;
  }
  std::iota(minor_to_major_.rbegin(), minor_to_major_.rend(), 0);
  if (!minor_to_major.empty()) {
    if (!std::ranges::is_permutation(minor_to_major, minor_to_major_)) {
      throw Error(Code::kInvalidArgument, "{", StrJoin(minor_to_major, ","),
                  "} is not a layout of ", ToString(), ": it must list each dimension once.");
    }
    minor_to_major_ = std::move(minor_to_major);
  }
  bytes_on_chip_ = LayOutOnChip(type_.bits(), dims_, minor_to_major_).bytes;
}

Strides Shape::strides() const {
  Strides strides(dims_.size());
  int64_t stride = type_.bytes();
  for (const int64_t dim : minor_to_major_) {
    strides[dim] = stride;
    stride *= dims_[dim];
  }
  return strides;
}

Shape Shape::WithLayout(std::vector<int64_t> minor_to_major) const {
  return {type_, dims_, std::move(minor_to_major)};
}

std::string Shape::ToString() const { return StrCat(type_.name(), "[", StrJoin(dims_, ","), "]"); }

}  // namespace pocketpod
