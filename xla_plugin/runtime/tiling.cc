#include "xla_plugin/runtime/tiling.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/strided.h"

namespace pocketpod {

Tiling::Tiling(std::vector<int64_t> grid, std::vector<int> tiles)
    : grid_(std::move(grid)), tiles_(std::move(tiles)) {
  for (const int64_t length : grid_) count_ *= length;
  holders_.assign(count_, -1);
  for (int device = static_cast<int>(tiles_.size()) - 1; device >= 0; --device) {
    holders_.at(tiles_[device]) = device;
  }
  if (std::ranges::find(holders_, -1) != holders_.end()) {
    throw Error(Code::kInternal, "A tiling has a tile that is on no device.");
  }
}

Shape Tiling::Whole(const Shape& tile) const {
  std::vector<int64_t> dims = grid_;
  const size_t stacked = grid_.size() - tile.dims().size();
  for (size_t dim = stacked; dim < dims.size(); ++dim) dims[dim] *= tile.dims()[dim - stacked];
  return {tile.type(), std::move(dims)};
}

StridedArray Tiling::Tile(const StridedArray& whole, const Shape& tile, int device) const {
  const auto stacked = std::ssize(grid_) - std::ssize(tile.dims());
  const std::byte* data = whole.data;
  int64_t rest = tiles_[device];
  for (auto dim = std::ssize(grid_) - 1; dim >= 0; rest /= grid_[dim--]) {
    const int64_t length = dim < stacked ? 1 : tile.dims()[dim - stacked];
    data += rest % grid_[dim] * length * whole.strides[dim];
  }
  return {data, {whole.strides.begin() + stacked, whole.strides.end()}};
}

bool Tiling::ReplicasAgree(std::span<const View> shards, const Shape& tile) const {
  // Each replica is compared with the tile's previous one, since neighbours often share memory.
  std::vector<int> compared = holders_;
  for (int device = 0; std::cmp_less(device, tiles_.size()); ++device) {
    const int other = std::exchange(compared[tiles_[device]], device);
    if (!Equals(shards[device], shards[other], tile)) return false;
  }
  return true;
}

View Tiling::Assemble(std::span<const View> shards, const Shape& tile, Allocator& allocator) const {
  const Shape shape = Whole(tile);
  const StridedArray in_place = {shards[holders_[0]].data, shape.strides()};
  const auto lies_in_place = [&](int device) {
    return Coincide(shards[device], Tile(in_place, tile, device), tile);
  };
  if (std::ranges::all_of(holders_, lies_in_place)) {
    auto owners = std::make_shared<std::vector<decltype(View::owner)>>();
    for (const int device : holders_) owners->push_back(shards[device].owner);
    return {in_place, std::move(owners)};
  }
  const Block block = Join(shards, tile, allocator);
  return {{block.get(), in_place.strides}, block, /*in_place=*/false};
}

Block Tiling::Join(std::span<const View> shards, const Shape& tile, Allocator& allocator) const {
  const Shape shape = Whole(tile);
  Block block = allocator.Allocate(shape.bytes());
  const StridedArray whole = {block.get(), shape.strides()};
  for (const int device : holders_) {
    const StridedArray place = Tile(whole, tile, device);
    Copy(shards[device], tile, block.get() + (place.data - whole.data), place.strides);
  }
  return block;
}

Tiling Tiling::Stacking(std::span<const View> shards, const Shape& tile) {
  // Going by addresses and not by values keeps the stacking the same from one step to the next.
  std::map<std::pair<const std::byte*, Strides>, int> numbers;
  std::vector<int> tiles;
  tiles.reserve(shards.size());
  for (const View& shard : shards) {
    tiles.push_back(numbers.try_emplace({shard.data, shard.strides}, numbers.size()).first->second);
  }
  std::vector<int64_t> grid(tile.dims().size() + 1, 1);
  grid[0] = std::ssize(numbers);
  return {std::move(grid), std::move(tiles)};
}

}  // namespace pocketpod
