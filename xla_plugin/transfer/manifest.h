// What an offer has, or what a pull wants.

#ifndef XLA_PLUGIN_TRANSFER_MANIFEST_H_
#define XLA_PLUGIN_TRANSFER_MANIFEST_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace pocketpod::transfer {

inline constexpr size_t kMaxRank = 64;

// An array that is cut into a grid of equal tiles, and some of those.
struct Spec {
  std::string dtype;
  int64_t item_bytes = 1;
  std::vector<int64_t> dims;
  std::vector<int64_t> tile_dims;
  // Their places in the grid's row-major order, rising. Replicas count once.
  std::vector<int64_t> tiles;

  int64_t cuts(size_t dim) const { return dims[dim] == 0 ? 1 : dims[dim] / tile_dims[dim]; }
  int64_t tile_count() const;  // In the whole grid.
  int64_t tile_bytes() const;
  int64_t bytes() const { return tile_bytes() * std::ssize(tiles); }

  // The index of a tile's first element.
  std::vector<int64_t> Origin(int64_t tile) const;
};

// A tree of arrays. Its *pieces* are the tiles of its leaves, in order.
struct Manifest {
  // Each leaf's path, followed by a zero byte.
  std::string names;
  // Tells trees apart whose leaves have the same paths.
  std::string containers;
  std::vector<Spec> specs;
  // For each leaf, one of `specs`.
  std::vector<uint32_t> leaves;

  const Spec& leaf(size_t i) const { return specs[leaves[i]]; }
};

// Throws unless all sizes are consistent and far from overflowing. All else here requires that.
void Validate(const Manifest& manifest);

// Throws, naming the first leaf that is at fault, unless `offered` has all that is `wanted`.
void CheckMatch(const Manifest& offered, const Manifest& wanted);

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_MANIFEST_H_
