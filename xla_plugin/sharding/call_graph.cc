#include "xla_plugin/sharding/call_graph.h"

#include <algorithm>

namespace pocketpod::sharding {

CallGraph::CallGraph(std::span<const Call> calls) {
  int count = 1;
  for (const Call& call : calls)
    count = std::max({count, call.callee + 1, call.place.function + 1});
  functions_.resize(count);
  functions_[0].is_reached = true;

  std::vector<std::vector<int>> made_by(count);
  std::vector<int> callers_left(count);
  for (int i = 0; i < std::ssize(calls); ++i) {
    made_by[calls[i].place.function].push_back(i);
    ++callers_left[calls[i].callee];
  }
  // Callers come before their callees. XLA refuses recursion, so a cycle may stay unreached.
  std::vector<int> ready;
  for (int function = 0; function < count; ++function) {
    if (callers_left[function] == 0) ready.push_back(function);
  }
  for (size_t next = 0; next < ready.size(); ++next) {
    for (const int i : made_by[ready[next]]) {
      const auto& [place, index] = calls[i];
      if (--callers_left[index] == 0) ready.push_back(index);
      if (!Reaches(place)) continue;
      Function& callee = functions_[index];
      if (!callee.is_reached) {
        callee = {true, Repeats(place), i, Region(place)};
        continue;
      }
      if (!callee.repeats) callee.repeats = {callee.first_call, i};
      if (callee.region != Region(place)) callee.region = kSeveralRegions;
    }
  }
}

int CallGraph::Region(Place place) const {
  if (place.region == kNoRegion) return Of(place).region;
  return Repeats(place) ? kSeveralRegions : place.region;
}

const CallGraph::Function& CallGraph::Of(Place place) const {
  static constexpr Function kNeverCalled;
  return place.function < std::ssize(functions_) ? functions_[place.function] : kNeverCalled;
}

}  // namespace pocketpod::sharding
