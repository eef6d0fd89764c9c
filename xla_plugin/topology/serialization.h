#ifndef XLA_PLUGIN_TOPOLOGY_SERIALIZATION_H_
#define XLA_PLUGIN_TOPOLOGY_SERIALIZATION_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "xla_plugin/topology/spec.h"

namespace pocketpod {

// Returns one line of text with a format version and a checksum. See docs/formats.md.
std::string SerializeTopology(const TopologySpec& spec);

// Parses that line wherever it is in `bytes`, since jaxlib wraps it in a message of its own.
TopologySpec DeserializeTopology(std::string_view bytes);

// Returns a hash of `spec` that is the same in every process and release.
uint64_t Fingerprint(const TopologySpec& spec);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_SERIALIZATION_H_
