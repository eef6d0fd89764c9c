#ifndef XLA_PLUGIN_TOPOLOGY_TOPOLOGY_H_
#define XLA_PLUGIN_TOPOLOGY_TOPOLOGY_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "xla_plugin/topology/chip.h"
#include "xla_plugin/topology/spec.h"

namespace pocketpod {

// Where a device sits in the pod.
struct Site {
  int id;
  int host;
  int slice;
  Coords coords;
  int core_on_chip;
};

// A cable between two chips of a slice. It leads from `from` one step up along `axis`.
struct Link {
  Coords from;
  Coords to;
  int axis;
  bool wraps;
};

// A pod: its devices, numbered as libtpu numbers them, and the links within each slice.
class Topology {
 public:
  explicit Topology(const TopologySpec& spec);

  const TopologySpec& spec() const { return spec_; }
  const Chip& chip() const { return *spec_.chip; }

  // Returns the devices in the order of jax.devices(): by host, then by id.
  std::span<const Site> sites() const { return sites_; }

  int hosts() const { return sites_.back().host + 1; }
  int64_t hbm_bytes_per_device() const;

  // Returns the links of one slice. An axis of two chips that wraps has two between them.
  std::vector<Link> Links() const;

  // Returns "v5e:4x4" or "2 slices of v5e:4x4". Pods with one description run the same programs.
  std::string Describe() const;

 private:
  TopologySpec spec_;
  std::vector<Site> sites_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_TOPOLOGY_H_
