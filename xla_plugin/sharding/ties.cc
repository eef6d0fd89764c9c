#include "xla_plugin/sharding/ties.h"

#include <map>
#include <utility>

namespace pocketpod::sharding {

std::vector<std::vector<Part>> PlanTies(std::span<const std::vector<int>> labels) {
  // Arrays with the same labels are tied whole, and only the first of them to any others. A vector
  // is its own dimension, and so lands in the same group as the dimensions that have its label.
  std::map<std::vector<int>, std::vector<Part>> by_labels;
  for (int array = 0; array < std::ssize(labels); ++array) {
    const std::vector<int>& own = labels[array];
    if (own.empty()) continue;
    std::vector<Part>& whole = by_labels[own];
    whole.push_back({array});
    if (whole.size() > 1 || own.size() == 1) continue;
    for (int dim = 0; dim < std::ssize(own); ++dim) by_labels[{own[dim]}].push_back({array, dim});
  }
  std::vector<std::vector<Part>> groups;
  for (auto& [_, parts] : by_labels) {
    if (parts.size() > 1) groups.push_back(std::move(parts));
  }
  return groups;
}

}  // namespace pocketpod::sharding
