// Copies and compares arrays that lie in memory in any order.

#ifndef XLA_PLUGIN_RUNTIME_STRIDED_H_
#define XLA_PLUGIN_RUNTIME_STRIDED_H_

#include <cstddef>

#include "xla_plugin/runtime/shape.h"

namespace pocketpod {

// An array's address and strides. Strides may be zero or negative.
struct StridedArray {
  const std::byte* data = nullptr;
  Strides strides;
};

// Returns whether both arrays have each element at the same address.
bool Coincide(const StridedArray& a, const StridedArray& b, const Shape& shape);

// Returns whether both arrays hold the same bits.
bool Equals(const StridedArray& a, const StridedArray& b, const Shape& shape);

void Copy(const StridedArray& array, const Shape& shape, std::byte* out, const Strides& strides);

// Returns whether `array` is already dense in the layout of `shape`.
inline bool IsDense(const StridedArray& array, const Shape& shape) {
  return Coincide(array, {array.data, shape.strides()}, shape);
}

// Copies `array` to `dense`, in the layout of `shape`.
inline void CopyToDense(const StridedArray& array, const Shape& shape, std::byte* dense) {
  Copy(array, shape, dense, shape.strides());
}

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_STRIDED_H_
