#ifndef XLA_PLUGIN_TOPOLOGY_SPEC_H_
#define XLA_PLUGIN_TOPOLOGY_SPEC_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "xla_plugin/topology/chip.h"
#include "xla_plugin/topology/slice_shape.h"

namespace pocketpod {

inline constexpr int kMaxDevices = 65'536;

// The parameters that distinguish one pod from another.
struct TopologySpec {
  const Chip* chip;
  Coords shape;
  Coords host_bounds;
  Wraparound wrap;
  int slices = 1;

  bool operator==(const TopologySpec&) const = default;
};

using OptionValue = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;
using Options = std::map<std::string, OptionValue, std::less<>>;

// Reads a name in libtpu's form ("v5e:4x4") or the cloud's ("v5litepod-16"), with the keywords
// that jax.experimental.topologies.get_topology_desc passes on: num_slices, chips_per_host_bounds,
// chip_config_name and wrap. An error quotes the input and suggests a valid one.
TopologySpec ParseTopology(std::string_view name, const Options& options = {});

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_SPEC_H_
