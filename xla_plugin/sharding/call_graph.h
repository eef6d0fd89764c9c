#ifndef XLA_PLUGIN_SHARDING_CALL_GRAPH_H_
#define XLA_PLUGIN_SHARDING_CALL_GRAPH_H_

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "xla_plugin/sharding/module.h"

namespace pocketpod::sharding {

// Says what becomes of an op once the compiler has inlined every call.
class CallGraph {
 public:
  // Region returns this if the inlined copies of an op lie in different regions.
  static constexpr int kSeveralRegions = -2;

  explicit CallGraph(std::span<const Call> calls);

  // Returns whether the op is reachable from main.
  bool Reaches(Place place) const { return Of(place).is_reached; }

  // If inlining makes several copies of the op, returns two calls that make different ones.
  std::optional<std::pair<int, int>> Repeats(Place place) const { return Of(place).repeats; }

  // Returns the innermost shard_map around the op, which may be in a caller.
  int Region(Place place) const;

 private:
  struct Function {
    bool is_reached = false;
    std::optional<std::pair<int, int>> repeats = std::nullopt;
    int first_call = 0;
    int region = kNoRegion;
  };

  const Function& Of(Place place) const;

  std::vector<Function> functions_;
};

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_CALL_GRAPH_H_
