#include "xla_plugin/runtime/strided.h"

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/large_copy.h"

namespace pocketpod {
namespace {

struct Axis {
  int64_t length;
  int64_t first_stride;
  int64_t second_stride;
};

// Nested loops that visit two arrays in the longest runs that are contiguous in both.
struct Runs {
  int64_t bytes;
  std::vector<Axis> loops;  // The innermost comes first.
};

Runs FindRuns(const Strides& first, const Strides& second, const Shape& shape) {
  Runs runs = {.bytes = shape.type().bytes(), .loops = {}};
  for (const int64_t dim : shape.minor_to_major()) {
    const Axis axis = {shape.dims()[dim], first[dim], second[dim]};
    if (axis.length == 1) continue;
    if (runs.loops.empty() && axis.first_stride == runs.bytes && axis.second_stride == runs.bytes) {
      runs.bytes *= axis.length;
    } else {
      runs.loops.push_back(axis);
    }
  }
  return runs;
}

// Calls `visit` with the start of each run in both arrays, until it returns false.
template <typename Byte, typename Visit>
bool ForEachRun(const std::byte* first, Byte* second, std::span<const Axis> loops,
                const Visit& visit) {
  if (loops.empty()) return visit(first, second);
  const Axis axis = loops.back();
  const auto inner = loops.first(loops.size() - 1);
  for (int64_t i = 0; i < axis.length; ++i) {
    const std::byte* a = first + (i * axis.first_stride);
    Byte* b = second + (i * axis.second_stride);
    if (!(inner.empty() ? visit(a, b) : ForEachRun(a, b, inner, visit))) return false;
  }
  return true;
}

// With kBytes known, memcpy is a single move. Zero stands for any other length.
template <int64_t kBytes>
void CopyRuns(const std::byte* data, const Runs& runs, std::byte* out) {
  ForEachRun(data, out, runs.loops, [bytes = runs.bytes](const std::byte* from, std::byte* to) {
    std::memcpy(to, from, kBytes > 0 ? kBytes : bytes);
    return true;
  });
}

}  // namespace

bool Coincide(const StridedArray& a, const StridedArray& b, const Shape& shape) {
  if (shape.bytes() == 0) return true;
  for (size_t dim = 0; dim < shape.dims().size(); ++dim) {
    if (shape.dims()[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return a.data == b.data;
}

bool Equals(const StridedArray& a, const StridedArray& b, const Shape& shape) {
  if (Coincide(a, b, shape)) return true;
  const Runs runs = FindRuns(a.strides, b.strides, shape);
  return ForEachRun(a.data, b.data, runs.loops, [&](const std::byte* x, const std::byte* y) {
    return std::memcmp(x, y, runs.bytes) == 0;
  });
}

void Copy(const StridedArray& array, const Shape& shape, std::byte* out, const Strides& strides) {
  if (shape.bytes() == 0) return;
  const Runs runs = FindRuns(array.strides, strides, shape);
  if (runs.bytes == 2) {
    CopyRuns<2>(array.data, runs, out);
  } else if (runs.bytes == 4) {
    CopyRuns<4>(array.data, runs, out);
  } else if (std::cmp_greater_equal(runs.bytes, kLargeCopyBytes)) {
    ForEachRun(array.data, out, runs.loops, [&](const std::byte* from, std::byte* to) {
      LargeCopy(to, from, runs.bytes);
      return true;
    });
  } else {
    CopyRuns<0>(array.data, runs, out);
  }
}

}  // namespace pocketpod
