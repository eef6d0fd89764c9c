// A folded program takes and returns each array whole, and its devices see parts of that.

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
  // `tiles` has each device's, numbered in the grid's row-major order. Every tile must occur.
  Tiling(std::vector<int64_t> grid, std::vector<int> tiles);

  std::span<const int> tiles() const { return tiles_; }
  bool has_replicas() const { return count_ < std::ssize(tiles_); }

  // The row-major array that tiles of this shape make up.
  Shape Whole(const Shape& tile) const;

  // The part of `whole` that `device` has.
  StridedArray Tile(const StridedArray& whole, const Shape& tile, int device) const;

  // Whether the replicas among `pieces`, one for each device, hold the same bits.
  bool ReplicasAgree(std::span<const View> shards, const Shape& tile) const;

  // The dense array that `pieces` make up. It is their own memory if they already lie that way.
  View Assemble(std::span<const View> shards, const Shape& tile, Allocator& allocator) const;

  // A stack that has a tile for each of `pieces` that lies in memory of its own.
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
