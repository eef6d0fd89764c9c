// Moves elements between a strided array and a dense one.

#ifndef XLA_PLUGIN_RUNTIME_STRIDED_H_
#define XLA_PLUGIN_RUNTIME_STRIDED_H_

#include <cstddef>

#include "xla_plugin/runtime/shape.h"

namespace pocketpod {

// An array that lies in memory in any order. Strides may be zero or negative.
struct StridedArray {
  const std::byte* data = nullptr;
  Strides strides;
};

// Whether `array` already lies as a dense array in the layout of `shape` would.
bool IsDense(const StridedArray& array, const Shape& shape);

// Copies `array` to `dense`, in the layout of `shape`.
void CopyToDense(const StridedArray& array, const Shape& shape, std::byte* dense);

// Whether CopyToDense would leave `dense` as it is.
bool EqualsDense(const StridedArray& array, const Shape& shape, const std::byte* dense);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_STRIDED_H_
