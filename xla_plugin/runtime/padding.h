// How a TPU stores an array: in whole tiles. docs/memory.md has the rule and where it comes from.

#ifndef XLA_PLUGIN_RUNTIME_PADDING_H_
#define XLA_PLUGIN_RUNTIME_PADDING_H_

#include <cstdint>
#include <span>

namespace pocketpod {

struct ChipLayout {
  int64_t bytes = 0;
  // The dimensions along a tile's rows and along its columns, or -1 where the rank is too low.
  int rows = -1;
  int columns = -1;
};

// Returns an array's layout on a TPU. A row-major array counts as having no layout of its own, and
// gets the one that pads least.
ChipLayout LayOutOnChip(int bits, std::span<const int64_t> dims,
                        std::span<const int64_t> minor_to_major);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_PADDING_H_
