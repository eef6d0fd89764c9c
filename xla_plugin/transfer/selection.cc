#include "xla_plugin/transfer/selection.h"

#include <algorithm>
#include <array>
#include <utility>

namespace pocketpod::transfer {

Selection::Selection(std::shared_ptr<const Offer> offer, Manifest wanted)
    : offer_(std::move(offer)), wanted_(std::move(wanted)) {
  for (size_t leaf = 0; leaf < wanted_.leaves.size(); ++leaf) {
    starts_.push_back(starts_.back() + wanted_.leaf(leaf).bytes());
  }
}

void Selection::ForEachRun(int64_t offset, int64_t length, const Visit& visit) const {
  if (offset < 0 || length < 0 || offset > bytes() || length > bytes() - offset) {
    throw Error(Code::kOutOfRange, "The peer asked for bytes that its pull does not have.");
  }
  for (const int64_t end = offset + length; offset < end;) {
    const size_t leaf = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
    const Spec& spec = wanted_.leaf(leaf);
    const int64_t tile_bytes = spec.tile_bytes();
    const int64_t slot = (offset - starts_[leaf]) / tile_bytes;
    const int64_t start = starts_[leaf] + (slot * tile_bytes);
    const std::vector<int64_t> origin = spec.Origin(spec.tiles[slot]);
    for (const int64_t stop = std::min(end, start + tile_bytes); offset < stop;) {
      const auto [first, count, stride] = RunsAt(leaf, origin, offset - start);
      for (int64_t i = 0; i < count && offset < stop; ++i) {
        const int64_t size = std::min(std::ssize(first), stop - offset);
        visit({&first.front() + (i * stride), static_cast<size_t>(size)});
        offset += size;
      }
    }
  }
}

Selection::Runs Selection::RunsAt(size_t leaf, const std::vector<int64_t>& origin,
                                  int64_t offset) const {
  const Spec& wanted = wanted_.leaf(leaf);
  const Spec& offered = offer_->manifest().leaf(leaf);
  const size_t rank = origin.size();

  // These hold the element's index in the wanted tile, and in the offered tile that has it.
  std::array<int64_t, kMaxRank> index;
  std::array<int64_t, kMaxRank> within;
  int64_t element = offset / wanted.item_bytes;
  int64_t tile = 0;
  int64_t tiles_per_cell = 1;
  for (size_t dim = rank; dim-- > 0;) {
    index[dim] = element % wanted.tile_dims[dim];
    element /= wanted.tile_dims[dim];
    within[dim] = (origin[dim] + index[dim]) % offered.tile_dims[dim];
    tile += (origin[dim] + index[dim]) / offered.tile_dims[dim] * tiles_per_cell;
    tiles_per_cell *= offered.cuts(dim);
  }
  const bool is_complete = std::ssize(offered.tiles) == tiles_per_cell;
  const Shard& shard = offer_->shard(
      leaf,
      is_complete ? tile : std::ranges::lower_bound(offered.tiles, tile) - offered.tiles.begin());

  const std::byte* data = shard.data;
  for (size_t dim = 0; dim < rank; ++dim) data += within[dim] * shard.strides[dim];
  // The run grows over one dimension after another, for as long as it covers each entirely.
  Runs runs;
  int64_t bytes = wanted.item_bytes;
  const int64_t skipped = offset % wanted.item_bytes;
  for (size_t dim = rank; dim-- > 0;) {
    const int64_t length =
        std::min(wanted.tile_dims[dim] - index[dim], offered.tile_dims[dim] - within[dim]);
    if (length > 1 && shard.strides[dim] != bytes) {
      if (skipped == 0) runs = {{}, length, shard.strides[dim]};
      break;
    }
    bytes *= length;
    if (length < wanted.tile_dims[dim]) break;
  }
  runs.first = std::string_view(reinterpret_cast<const char*>(data), bytes).substr(skipped);
  return runs;
}

}  // namespace pocketpod::transfer
