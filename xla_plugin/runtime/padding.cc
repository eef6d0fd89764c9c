#include "xla_plugin/runtime/padding.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace pocketpod {
namespace {

// A tile is up to 8 rows of 128 words.
constexpr int64_t kRows = 8;
constexpr int64_t kColumns = 128;
constexpr int kWordBits = 32;

// Sizes saturate at this, which is far beyond any memory and low enough for sums not to overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 56;

int64_t RoundUp(int64_t length, int64_t step) { return (length + step - 1) / step * step; }

// Rounds `length` up to whole tiles. A short one gets a shorter tile: the next power of two.
int64_t Padded(int64_t length, int64_t shortest_tile, int64_t longest_tile) {
  const auto fitting = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length)));
  return RoundUp(length, std::max(shortest_tile, std::min(longest_tile, fitting)));
}

int64_t Times(int64_t a, int64_t b) { return a > kMaxBytes / b ? kMaxBytes : a * b; }

}  // namespace

ChipLayout LayOutOnChip(int bits, std::span<const int64_t> dims,
                        std::span<const int64_t> minor_to_major) {
  if (bits == 0 || std::ranges::find(dims, 0) != dims.end()) return {};
  const auto width = static_cast<int>(std::bit_ceil(static_cast<unsigned>(bits)));
  // Narrow types share a word between rows. Wide ones are split into arrays of words.
  const int64_t packing = std::max(kWordBits / width, 1);
  const auto bytes_of = [&](int64_t elements) {
    return width < 8 ? elements / (8 / width) : Times(elements, width / 8);
  };

  const int rank = static_cast<int>(dims.size());
  if (rank < 2) {
    const int64_t length = rank == 0 ? 1 : dims[0];
    return {bytes_of(Padded(length, kColumns * packing, kColumns * kRows)), -1, rank - 1};
  }
  const auto tiled = [&](int rows, int columns) -> ChipLayout {
    int64_t elements = Times(Padded(dims[rows], packing, kRows), RoundUp(dims[columns], kColumns));
    for (int dim = 0; dim < rank; ++dim) {
      if (dim != rows && dim != columns) elements = Times(elements, dims[dim]);
    }
    return {bytes_of(elements), rows, columns};
  };
  ChipLayout best = tiled(static_cast<int>(minor_to_major[1]), static_cast<int>(minor_to_major[0]));
  if (!std::ranges::is_sorted(minor_to_major, std::greater())) return best;
  for (int columns = rank - 1; columns >= 0; --columns) {
    for (int rows = rank - 1; rows >= 0; --rows) {
      if (rows == columns) continue;
      if (const ChipLayout other = tiled(rows, columns); other.bytes < best.bytes) best = other;
    }
  }
  return best;
}

}  // namespace pocketpod
