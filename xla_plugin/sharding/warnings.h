#ifndef XLA_PLUGIN_SHARDING_WARNINGS_H_
#define XLA_PLUGIN_SHARDING_WARNINGS_H_

#include <vector>

#include "xla_plugin/sharding/call_graph.h"
#include "xla_plugin/sharding/disjoint_sets.h"
#include "xla_plugin/sharding/module.h"

namespace pocketpod::sharding {

// After this many warnings of one kind, one more sums up the rest.
inline constexpr int kMaxWarningsOfAKind = 5;

// Returns warnings about what the compiler would do silently, and the user is unlikely to want.
std::vector<Warning> FindWarnings(const Module& module, const CallGraph& graph,
                                  DisjointSets groups);

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_WARNINGS_H_
