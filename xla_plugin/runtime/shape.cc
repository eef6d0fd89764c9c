#include "xla_plugin/runtime/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/padding.h"

namespace pocketpod {
namespace {

// This limit keeps every size and stride within 64 bits, even when it is counted in bits.
constexpr int64_t kMaxElements = int64_t{1} << 55;

}  // namespace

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
