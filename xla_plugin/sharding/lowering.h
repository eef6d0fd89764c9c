// Decides what a module's sharding groups become before the compiler sees them.

#ifndef XLA_PLUGIN_SHARDING_LOWERING_H_
#define XLA_PLUGIN_SHARDING_LOWERING_H_

#include <vector>

#include "xla_plugin/sharding/module.h"

namespace pocketpod::sharding {

struct Lowering {
  // Each member's new group. Groups that shared a value are one, and they count from zero in the
  // order of their first members.
  std::vector<int> groups;
  // The members that are to be kept apart from an edge of the program by a copy.
  std::vector<int> copied;
  std::vector<Warning> warnings;
};

// Throws for a group that the compiler would refuse.
Lowering Lower(const Module& module);

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_LOWERING_H_
