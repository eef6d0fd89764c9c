#include "xla_plugin/runtime/strided.h"

#include <cstring>
#include <span>
#include <vector>

namespace pocketpod {
namespace {

struct Axis {
  int64_t length;
  int64_t stride;
};

// A strided array as nested loops over its longest contiguous runs, in the dense array's order.
struct Runs {
  int64_t bytes;
  std::vector<Axis> loops;  // The innermost comes first.
};

Runs FindRuns(const StridedArray& array, const Shape& shape) {
  Runs runs = {.bytes = shape.type().bytes(), .loops = {}};
  for (const int64_t dim : shape.minor_to_major()) {
    const Axis axis = {shape.dims()[dim], array.strides[dim]};
    if (axis.length == 1) continue;
    if (runs.loops.empty() && axis.stride == runs.bytes) {
      runs.bytes *= axis.length;
    } else {
      runs.loops.push_back(axis);
    }
  }
  return runs;
}

// Calls `visit` with the start of each run, until it returns false.
template <typename Visit>
bool ForEachRun(const std::byte* data, std::span<const Axis> loops, Visit& visit) {
  if (loops.empty()) return visit(data);
  const auto [length, stride] = loops.back();
  const auto inner = loops.first(loops.size() - 1);
  for (int64_t i = 0; i < length; ++i) {
    const std::byte* start = data + (i * stride);
    if (!(inner.empty() ? visit(start) : ForEachRun(start, inner, visit))) return false;
  }
  return true;
}

// With kBytes known, memcpy is a single move. Zero stands for any other length.
template <int64_t kBytes>
void CopyRuns(const std::byte* data, const Runs& runs, std::byte* dense) {
  const int64_t bytes = runs.bytes;
  auto copy = [&](const std::byte* run) {
    std::memcpy(dense, run, kBytes > 0 ? kBytes : bytes);
    dense += bytes;
    return true;
  };
  ForEachRun(data, runs.loops, copy);
}

}  // namespace

bool IsDense(const StridedArray& array, const Shape& shape) {
  return shape.bytes() == 0 || FindRuns(array, shape).loops.empty();
}

void CopyToDense(const StridedArray& array, const Shape& shape, std::byte* dense) {
  if (shape.bytes() == 0) return;
  const Runs runs = FindRuns(array, shape);
  if (runs.bytes == 2) {
    CopyRuns<2>(array.data, runs, dense);
  } else if (runs.bytes == 4) {
    CopyRuns<4>(array.data, runs, dense);
  } else {
    CopyRuns<0>(array.data, runs, dense);
  }
}

bool EqualsDense(const StridedArray& array, const Shape& shape, const std::byte* dense) {
  if (shape.bytes() == 0) return true;
  const Runs runs = FindRuns(array, shape);
  auto compare = [&](const std::byte* run) {
    const bool equal = std::memcmp(dense, run, runs.bytes) == 0;
    dense += runs.bytes;
    return equal;
  };
  return ForEachRun(array.data, runs.loops, compare);
}

}  // namespace pocketpod
