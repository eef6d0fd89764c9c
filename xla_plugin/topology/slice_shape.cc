#include "xla_plugin/topology/slice_shape.h"

#include <algorithm>
#include <span>

#include "xla_plugin/base/strings.h"

namespace pocketpod {
namespace {

constexpr Coords kHostBounds = {2, 2, 1};

// Three-dimensional pods are racks of 4x4x4 chips, which optical switches join in any order.
constexpr int kCubeEdge = 4;
constexpr int kCubeChips = kCubeEdge * kCubeEdge * kCubeEdge;

constexpr std::array<Coords, 8> kCloudShapes2D = {
    {{1, 1, 1}, {2, 2, 1}, {2, 4, 1}, {4, 4, 1}, {4, 8, 1}, {8, 8, 1}, {8, 16, 1}, {16, 16, 1}}};
constexpr std::array<Coords, 5> kCloudSubcubeShapes = {
    {{1, 1, 1}, {2, 2, 1}, {2, 2, 2}, {2, 2, 4}, {2, 4, 4}}};

std::string Extent(const Chip& chip, const Coords& shape) {
  return StrJoin(std::span(shape).first(chip.axes), "x");
}

bool FitsInPod(const Chip& chip, const Coords& shape) {
  const int64_t most = Volume(chip.largest_slice);
  for (int axis = 0; axis < 3; ++axis) {
    if (shape[axis] > (chip.axes == 2 ? chip.largest_slice[axis] : most)) return false;
  }
  return Volume(shape) <= most;
}

// Returns the most nearly cubic shape made of `cubes` whole cubes, with its axes ascending.
Coords MostCubic(int cubes) {
  Coords best = {1, 1, cubes};
  for (int x = 1; x * x * x <= cubes; ++x) {
    for (int y = x; x * y * y <= cubes; ++y) {
      const int z = cubes / (x * y);
      if (x * y * z == cubes && x + y + z < best[0] + best[1] + best[2]) best = {x, y, z};
    }
  }
  return {best[0] * kCubeEdge, best[1] * kCubeEdge, best[2] * kCubeEdge};
}

}  // namespace

std::string SliceName(const Chip& chip, const Coords& shape) {
  return StrCat(chip.name, ":", Extent(chip, shape));
}

Coords DefaultHostBounds(const Coords& shape) {
  const bool part_of_host =
      shape[0] <= kHostBounds[0] && shape[1] <= kHostBounds[1] && shape[2] <= kHostBounds[2];
  return part_of_host ? shape : kHostBounds;
}

Wraparound DefaultWraparound(const Chip& chip, const Coords& shape) {
  if (chip.axes == 2) {
    return {shape[0] == chip.largest_slice[0], shape[1] == chip.largest_slice[1], false};
  }
  const bool cubes = std::ranges::all_of(shape, [](int n) { return n % kCubeEdge == 0; });
  return {cubes, cubes, cubes};
}

std::optional<std::string> WhyImpossible(const Chip& chip, const Coords& shape,
                                         const Coords& host_bounds) {
  if (std::ranges::min(shape) < 1) return "every axis needs at least one chip";
  if (!FitsInPod(chip, shape)) {
    return StrCat("a ", chip.name, " slice has at most ", Volume(chip.largest_slice), " chips (",
                  Extent(chip, chip.largest_slice), "), and larger jobs use several slices");
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (shape[axis] % host_bounds[axis] != 0) {
      return StrCat("it does not divide into hosts of ", StrJoin(host_bounds, "x"), " chips");
    }
  }
  return std::nullopt;
}

Coords NearestShape(const Chip& chip, const Coords& shape) {
  Coords nearest = {1, 1, 1};
  for (int axis = 0; axis < chip.axes; ++axis) {
    const int step = kHostBounds[axis];
    nearest[axis] = std::max(shape[axis] + (shape[axis] % step), step);
    if (chip.axes == 2) nearest[axis] = std::min(nearest[axis], chip.largest_slice[axis]);
  }
  return FitsInPod(chip, nearest) ? nearest : chip.largest_slice;
}

std::optional<Coords> CloudShape(const Chip& chip, int64_t chips) {
  if (chips < 1 || chips > Volume(chip.largest_slice)) return std::nullopt;
  if (chip.axes == 3 && chips % kCubeChips == 0) {
    return MostCubic(static_cast<int>(chips / kCubeChips));
  }
  using Shapes = std::span<const Coords>;
  for (const Coords& shape :
       chip.axes == 2 ? Shapes(kCloudShapes2D) : Shapes(kCloudSubcubeShapes)) {
    if (Volume(shape) == chips) return shape;
  }
  return std::nullopt;
}

int64_t NearestCloudChipCount(const Chip& chip, int64_t chips) {
  chips = std::clamp<int64_t>(chips, 1, Volume(chip.largest_slice));
  for (int64_t distance = 0;; ++distance) {
    if (CloudShape(chip, chips + distance)) return chips + distance;
    if (CloudShape(chip, chips - distance)) return chips - distance;
  }
}

}  // namespace pocketpod
