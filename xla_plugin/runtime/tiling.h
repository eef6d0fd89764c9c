// A folded program takes and returns each array whole, and each device's shard is a tile of it.

#ifndef XLA_PLUGIN_RUNTIME_TILING_H_
#define XLA_PLUGIN_RUNTIME_TILING_H_

#include <cstdint>
#include <span>
#include <vector>

#include "xla_plugin/runtime/allocator.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// Cuts an array into a grid of equal tiles, and gives each device one. Devices with the same tile
// are replicas. A grid with one more dimension than the tiles have is a stack of them.
class Tiling {
 public:
  // `tiles` holds each device's tile, numbered in the grid's row-major order. All tiles must occur.
  Tiling(std::vector<int64_t> grid, std::vector<int> tiles);

  const std::vector<int64_t>& grid() const { return grid_; }
  std::span<const int> tiles() const { return tiles_; }
  bool has_replicas() const { return count_ < std::ssize(tiles_); }

  // Returns the shape of the row-major array that tiles of this shape make up.
  Shape Whole(const Shape& tile) const;

  // Returns the part of `whole` that `device` has.
  StridedArray Tile(const StridedArray& whole, const Shape& tile, int device) const;

  // Returns whether the replicas among `shards`, one for each device, hold the same bits.
  bool ReplicasAgree(std::span<const View> shards, const Shape& tile) const;

  // Returns the dense array that `shards` make up, without a copy if they already lie that way.
  View Assemble(std::span<const View> shards, const Shape& tile, Allocator& allocator) const;

  // Returns a new block with the dense array that `shards` make up.
  Block Join(std::span<const View> shards, const Shape& tile, Allocator& allocator) const;

  // Returns a stack with one tile for each of `shards` that lies in memory of its own.
  static Tiling Stacking(std::span<const View> shards, const Shape& tile);

 private:
  std::vector<int64_t> grid_;
  std::vector<int> tiles_;
  int64_t count_ = 1;
  // For each tile, the first device that has it.
  std::vector<int> holders_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_TILING_H_
