#ifndef XLA_PLUGIN_TOPOLOGY_NAME_H_
#define XLA_PLUGIN_TOPOLOGY_NAME_H_

#include <string_view>

#include "xla_plugin/topology/chip.h"

namespace pocketpod {

// A parsed topology name. The shape has yet to be checked against its hosts.
struct NamedSlice {
  const Chip* chip;
  Coords shape;
  Coords host_bounds;
};

NamedSlice ParseName(std::string_view name);

[[noreturn]] void RejectName(std::string_view name, std::string_view reason,
                             std::string_view suggestion);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_NAME_H_
