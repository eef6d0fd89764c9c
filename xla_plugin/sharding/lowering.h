// Decides what a module's sharding groups become before the compiler sees them.

#ifndef XLA_PLUGIN_SHARDING_LOWERING_H_
#define XLA_PLUGIN_SHARDING_LOWERING_H_

#include <vector>

#include "xla_plugin/sharding/module.h"

namespace pocketpod::sharding {

struct Lowering {
  // Each member's new group. Groups that shared a value are merged, and groups are numbered from
  // zero in the order of their first members.
  std::vector<int> groups;
  // The members that need a copy to separate them from a region's argument or the program's result.
  std::vector<int> copied;
  std::vector<Warning> warnings;
};

// Plans the lowering. Throws for a group that the compiler would refuse.
Lowering Lower(const Module& module);

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_LOWERING_H_
