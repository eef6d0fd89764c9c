#ifndef XLA_PLUGIN_KERNELS_PLACE_H_
#define XLA_PLUGIN_KERNELS_PLACE_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/base/status.h"

namespace pocketpod::kernels {

// Where and when a kernel does something.
struct Place {
  // A source line such as "kernel.py:12", or nothing.
  std::string line;
  // The indices of the grid step. There are none outside of a grid.
  std::vector<int64_t> step;
  // The cores of all devices are numbered through, a device's side by side.
  int64_t core = 0;
};

// The devices and cores that run a kernel together.
struct Mesh {
  // The names and sizes of the devices' axes. There are none if a device runs the kernel alone.
  std::vector<std::pair<std::string, int64_t>> axes;
  int64_t cores_per_device = 1;

  int64_t devices() const;
  int64_t cores() const { return devices() * cores_per_device; }

  // Returns a phrase such as " at kernel.py:12 in grid step (1, 0) on device (x=2)", or nothing.
  std::string Describe(const Place& place) const;
};

// Returns a text such as "(1, 0)".
std::string FormatIndex(const std::vector<int64_t>& index);

// Stops a kernel for a mistake of its author's.
template <typename... Parts>
[[noreturn]] void Fault(const Parts&... message) {
  throw Error(Code::kInvalidArgument, message...);
}

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_PLACE_H_
