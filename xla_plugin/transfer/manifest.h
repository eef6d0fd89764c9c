// A manifest describes the arrays that an offer has, or that a pull wants.

#ifndef XLA_PLUGIN_TRANSFER_MANIFEST_H_
#define XLA_PLUGIN_TRANSFER_MANIFEST_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace pocketpod::transfer {

inline constexpr size_t kMaxRank = 64;

// Describes an array that is cut into a grid of equal tiles, and selects some of those tiles.
struct Spec {
  std::string dtype;
  int64_t item_bytes = 1;
  std::vector<int64_t> dims;
  std::vector<int64_t> tile_dims;
  // The selected tiles' row-major indices in the grid, ascending. Replicas count once.
  std::vector<int64_t> tiles;

  int64_t cuts(size_t dim) const { return dims[dim] == 0 ? 1 : dims[dim] / tile_dims[dim]; }
  int64_t tile_count() const;  // Counts the whole grid, selected or not.
  int64_t tile_bytes() const;
  int64_t bytes() const { return tile_bytes() * std::ssize(tiles); }

  // Returns the index of a tile's first element.
  std::vector<int64_t> Origin(int64_t tile) const;
};

// Describes a tree of arrays. Its *shards* are the selected tiles of its leaves, in order.
struct Manifest {
  // Each leaf's path, followed by a zero byte.
  std::string names;
  // The tree's container structure, which tells apart trees whose leaves have the same paths.
  std::string containers;
  std::vector<Spec> specs;
  // Each leaf's index into `specs`.
  std::vector<uint32_t> leaves;

  const Spec& leaf(size_t i) const { return specs[leaves[i]]; }
};

// Throws unless all sizes are consistent and far from overflowing, as the rest of this file needs.
void Validate(const Manifest& manifest);

// Throws, naming the first leaf that is at fault, unless `offered` has all that is `wanted`.
void CheckMatch(const Manifest& offered, const Manifest& wanted);

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_MANIFEST_H_
