#include "xla_plugin/sharding/lowering.h"

#include <string>
#include <utility>

#include "xla_plugin/base/status.h"
#include "xla_plugin/sharding/call_graph.h"
#include "xla_plugin/sharding/disjoint_sets.h"
#include "xla_plugin/sharding/warnings.h"

namespace pocketpod::sharding {
namespace {

// Checks member `i` against `first`, the first member of its group that is reachable from main.
void Check(const Module& module, const CallGraph& graph, int first, int i) {
  const auto at = module.member_source;
  const Member& a = module.members[first];
  const Member& b = module.members[i];
  if (a.dims != b.dims) {
    throw Error(Code::kInvalidArgument, "A sharding group has a member of shape (",
                StrJoin(a.dims, ", "), ") at ", at(first), " and one of shape (",
                StrJoin(b.dims, ", "), ") at ", at(i),
                ". To tie single dimensions, use pocketpod.shard_alike with `dims`.");
  }
  if (const auto calls = graph.Repeats(b.place);
      calls && graph.Region(b.place) == CallGraph::kSeveralRegions) {
    throw Error(Code::kInvalidArgument, "The sharding group at ", at(i),
                " crosses the boundary of a shard_map, because the calls at ",
                module.call_source(calls->first), " and ", module.call_source(calls->second),
                " share one function and so one group. pocketpod.shard_alike gives each call its "
                "own.");
  }
  if (graph.Region(a.place) != graph.Region(b.place)) {
    throw Error(Code::kInvalidArgument,
                "A sharding group crosses the boundary of a shard_map, between its members at ",
                at(first), " and ", at(i), ". Tie values that are on the same side.");
  }
}

}  // namespace

Lowering Lower(const Module& module) {
  const std::vector<Member>& members = module.members;
  const CallGraph graph(module.calls);
  DisjointSets sets(members.size());
  sets.JoinBy([&](int i) { return std::pair(members[i].is_hint, members[i].group); });
  sets.JoinBy([&](int i) { return std::pair(members[i].is_hint, members[i].value); });

  Lowering lowering;
  std::vector<int> first_reached;
  for (int i = 0; i < std::ssize(members); ++i) {
    const int lowest = sets.Lowest(i);
    const int group =
        lowest == i ? static_cast<int>(first_reached.size()) : lowering.groups[lowest];
    if (lowest == i) first_reached.push_back(-1);
    lowering.groups.push_back(group);
    if (!graph.Reaches(members[i].place)) continue;
    if (first_reached[group] < 0) first_reached[group] = i;
    Check(module, graph, first_reached[group], i);
    if (members[i].is_hazard()) lowering.copied.push_back(i);
  }
  lowering.warnings = FindWarnings(module, graph, std::move(sets));
  return lowering;
}

}  // namespace pocketpod::sharding
