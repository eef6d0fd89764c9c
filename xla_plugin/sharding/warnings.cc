#include "xla_plugin/sharding/warnings.h"

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "xla_plugin/base/strings.h"

namespace pocketpod::sharding {
namespace {

// Members that have one cause in common.
struct Finding {
  int member = 0;
  int other = 0;
  int64_t bytes = 0;
};

template <typename Key, typename Describe>
void Report(const std::map<Key, Finding>& findings, std::string_view rest, const Describe& describe,
            std::vector<Warning>& warnings) {
  Finding others;
  int count = 0;
  for (const auto& [key, finding] : findings) {
    if (++count <= kMaxWarningsOfAKind) {
      warnings.push_back({describe(key, finding), finding.member});
    } else {
      others = {.member = finding.member, .bytes = others.bytes + finding.bytes};
    }
  }
  if (count <= kMaxWarningsOfAKind) return;
  warnings.push_back({StrCat(count - kMaxWarningsOfAKind, " more ", rest, ", with ",
                             FormatBytes(others.bytes), " in all."),
                      others.member});
}

void FindConflicts(const Module& module, const CallGraph& graph, DisjointSets& tied,
                   std::vector<Warning>& warnings) {
  // Maps a set and a dimension to the first member that is pinned there.
  std::map<std::pair<int, size_t>, int> deciders;
  std::set<int> counted;
  std::map<int, Finding> conflicts;
  for (int i = 0; i < std::ssize(module.members); ++i) {
    const Member& member = module.members[i];
    if (member.is_hint || !graph.Reaches(member.place)) continue;
    for (size_t dim = 0; dim < member.pin.size(); ++dim) {
      if (member.pin[dim] == kOpen) continue;
      const int decider = deciders.try_emplace({tied.Lowest(i), dim}, i).first->second;
      if (module.members[decider].pin[dim] != member.pin[dim] &&
          counted.insert(member.array).second) {
        conflicts.try_emplace(tied.Lowest(i), Finding{i, decider}).first->second.bytes +=
            member.bytes;
      }
    }
  }
  const auto describe = [&](int /*set*/, const Finding& found) {
    return StrCat(
        "The sharding group at ", module.member_source(found.member),
        " ties values that are pinned to different shardings: ", module.pin_text(found.other),
        " and ", module.pin_text(found.member), ". So ", FormatBytes(found.bytes),
        " will be resharded, or stay as it is despite the group. Pin only one of them.");
  };
  Report(conflicts, "sharding groups tie values that are pinned differently", describe, warnings);
}

void FindRepeats(const Module& module, const CallGraph& graph, std::vector<Warning>& warnings) {
  std::map<std::pair<int, int>, Finding> by_calls;
  for (int i = 0; i < std::ssize(module.members); ++i) {
    if (const auto calls = graph.Repeats(module.members[i].place)) {
      by_calls.try_emplace(*calls, Finding{i}).first->second.bytes += module.members[i].bytes;
    }
  }
  const auto describe = [&](std::pair<int, int> calls, const Finding& found) {
    return StrCat("The function with the sharding group at ", module.member_source(found.member),
                  " is called twice, at ", module.call_source(calls.first), " and ",
                  module.call_source(calls.second),
                  ", which merges the groups of both calls. If their shardings differ, up to ",
                  FormatBytes(found.bytes),
                  " will be resharded. pocketpod.shard_alike gives each call its own.");
  };
  Report(by_calls, "functions merge sharding groups by being called twice", describe, warnings);
}

void FindHazards(const Module& module, const CallGraph& graph, std::vector<Warning>& warnings) {
  for (int i = 0; i < std::ssize(module.members); ++i) {
    const Member& member = module.members[i];
    if (!member.is_hazard() || !graph.Reaches(member.place)) continue;
    warnings.push_back(
        {StrCat("The sharding group at ", module.member_source(i),
                member.is_only_result ? " has the program's only result"
                                      : " has an argument of a partly manual shard_map",
                " as a member. That works here, but "
                "can abort the process on other backends. pocketpod.shard_alike works on all."),
         i});
    return;
  }
}

}  // namespace

std::vector<Warning> FindWarnings(const Module& module, const CallGraph& graph,
                                  DisjointSets groups) {
  // Shardings flow from a value to its copies, and so on into their groups.
  groups.JoinBy(
      [&](int i) { return std::pair(module.members[i].is_hint, module.members[i].origin); });
  std::vector<Warning> warnings;
  FindConflicts(module, graph, groups, warnings);
  FindRepeats(module, graph, warnings);
  FindHazards(module, graph, warnings);
  return warnings;
}

}  // namespace pocketpod::sharding
