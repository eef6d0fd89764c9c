// Turns "these dimensions are to be sharded alike" into groups whose members have one shape.

#ifndef XLA_PLUGIN_SHARDING_TIES_H_
#define XLA_PLUGIN_SHARDING_TIES_H_

#include <optional>
#include <span>
#include <vector>

namespace pocketpod::sharding {

// A whole array, or the vector that is left of it when all other dimensions are reduced away.
// Shardings flow through a reduction both ways, and nothing is left of it after partitioning.
struct Part {
  int array = 0;
  std::optional<int> dim = std::nullopt;

  bool operator==(const Part&) const = default;
};

// Returns the groups that tie all dimensions with the same label. Each array has one label for each
// of its dimensions.
std::vector<std::vector<Part>> PlanTies(std::span<const std::vector<int>> labels);

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_TIES_H_
