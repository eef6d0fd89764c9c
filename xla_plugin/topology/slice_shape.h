// Which shapes a slice can have, and how each is wired and split among hosts.

#ifndef XLA_PLUGIN_TOPOLOGY_SLICE_SHAPE_H_
#define XLA_PLUGIN_TOPOLOGY_SLICE_SHAPE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "xla_plugin/topology/chip.h"

namespace pocketpod {

// For each axis, whether a link joins its two ends.
using Wraparound = std::array<bool, 3>;

// Returns a name such as "v5e:4x4".
std::string SliceName(const Chip& chip, const Coords& shape);

// Returns the block of chips that one host drives, unless the user says otherwise.
Coords DefaultHostBounds(const Coords& shape);

Wraparound DefaultWraparound(const Chip& chip, const Coords& shape);

// Returns why no slice of `chip` has this shape and these hosts, or nothing if one has.
std::optional<std::string> WhyImpossible(const Chip& chip, const Coords& shape,
                                         const Coords& host_bounds);

// Returns the possible shape that is most like `shape`, whose extents may be anything from 0 on.
Coords NearestShape(const Chip& chip, const Coords& shape);

// Returns the shape in which Cloud TPU offers this many chips, if it does.
std::optional<Coords> CloudShape(const Chip& chip, int64_t chips);

// Returns the count nearest to `chips` that has a CloudShape.
int64_t NearestCloudChipCount(const Chip& chip, int64_t chips);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_SLICE_SHAPE_H_
