#ifndef XLA_PLUGIN_TRANSFER_TESTING_H_
#define XLA_PLUGIN_TRANSFER_TESTING_H_

#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/transfer/manifest.h"
#include "xla_plugin/transfer/offer.h"

namespace pocketpod::transfer {

using Dims = std::vector<int64_t>;
using Ints = std::vector<int32_t>;

// Returns a manifest of one int32 leaf, with all of its tiles.
inline Manifest OneLeaf(const Dims& dims, const Dims& tile_dims) {
  Spec spec = {"int32", 4, dims, tile_dims, {}};
  spec.tiles.resize(spec.tile_count());
  std::iota(spec.tiles.begin(), spec.tiles.end(), 0);
  return {std::string(".w\0", 3), "Node(*)", {spec}, {0}};
}

inline Ints Counting(size_t size) {
  Ints values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

// Fills an offer of one leaf with views of a row-major array that counts from zero.
inline std::weak_ptr<const Ints> ProvideCounting(Offer& offer) {
  const Spec& spec = offer.manifest().leaf(0);
  const auto values =
      std::make_shared<const Ints>(Counting(spec.tile_count() * spec.tile_bytes() / 4));
  Dims strides(spec.dims.size(), 4);
  for (size_t dim = strides.size(); dim > 1; --dim)
    strides[dim - 2] = strides[dim - 1] * spec.dims[dim - 1];
  for (size_t slot = 0; slot < spec.tiles.size(); ++slot) {
    const Dims origin = spec.Origin(spec.tiles[slot]);
    const int64_t offset =
        std::inner_product(origin.begin(), origin.end(), strides.begin(), int64_t{0});
    offer.Provide(0, slot,
                  {reinterpret_cast<const std::byte*>(values->data()) + offset, strides, values});
  }
  return values;
}

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_TESTING_H_
