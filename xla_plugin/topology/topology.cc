#include "xla_plugin/topology/topology.h"

#include <algorithm>
#include <utility>

#include "xla_plugin/base/strings.h"
#include "xla_plugin/topology/slice_shape.h"

namespace pocketpod {
namespace {

// With several slices, the ids of slice s start at (s + 1) times this.
constexpr int kIdsPerSlice = 100'000;
// Each device sets this much memory aside for every device of its slice.
constexpr int64_t kReservedBytesPerPeer = 512;

// Chips and hosts are both counted with x running fastest.
int Linearize(const Coords& at, const Coords& extent) {
  return at[0] + (extent[0] * (at[1] + (extent[1] * at[2])));
}

Coords Delinearize(int index, const Coords& extent) {
  return {index % extent[0], index / extent[0] % extent[1], index / (extent[0] * extent[1])};
}

Coords Divide(const Coords& a, const Coords& b) { return {a[0] / b[0], a[1] / b[1], a[2] / b[2]}; }

}  // namespace

Topology::Topology(const TopologySpec& spec) : spec_(spec) {
  const Coords host_grid = Divide(spec.shape, spec.host_bounds);
  const int hosts_per_slice = static_cast<int>(Volume(host_grid));
  const int cores = chip().devices_per_chip;
  for (int slice = 0; slice < spec.slices; ++slice) {
    // Past 21,473 slices libtpu's ids would overflow 32 bits, so the stride is smaller.
    const int stride = spec.slices < INT32_MAX / kIdsPerSlice ? kIdsPerSlice : 10'000;
    const int first_id = spec.slices == 1 ? 0 : stride * (slice + 1);
    for (int index = 0; index < Volume(spec.shape) * cores; ++index) {
      const Coords coords = Delinearize(index / cores, spec.shape);
      const int host = Linearize(Divide(coords, spec.host_bounds), host_grid);
      sites_.push_back({.id = first_id + index,
                        .host = (slice * hosts_per_slice) + host,
                        .slice = slice,
                        .coords = coords,
                        .core_on_chip = index % cores});
    }
  }
  std::ranges::sort(sites_, {}, [](const Site& site) { return std::pair(site.host, site.id); });
}

int64_t Topology::hbm_bytes_per_device() const {
  return chip().hbm_bytes - (kReservedBytesPerPeer * Volume(spec_.shape) * chip().devices_per_chip);
}

std::vector<Link> Topology::Links() const {
  std::vector<Link> links;
  for (int index = 0; index < Volume(spec_.shape); ++index) {
    const Coords from = Delinearize(index, spec_.shape);
    for (int axis = 0; axis < 3; ++axis) {
      Coords to = from;
      to[axis] = (from[axis] + 1) % spec_.shape[axis];
      const bool wraps = to[axis] == 0;
      if (to != from && (!wraps || spec_.wrap[axis])) links.push_back({from, to, axis, wraps});
    }
  }
  return links;
}

std::string Topology::Describe() const {
  const std::string slice = SliceName(chip(), spec_.shape);
  return spec_.slices == 1 ? slice : StrCat(spec_.slices, " slices of ", slice);
}

}  // namespace pocketpod
