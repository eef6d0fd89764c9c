#ifndef XLA_PLUGIN_RUNTIME_RESERVATIONS_H_
#define XLA_PLUGIN_RUNTIME_RESERVATIONS_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/event.h"

namespace pocketpod {

// Tracks memory that programs hold until they end. It reads their events, instead of being called
// at their end, so whoever has waited for a program never finds it still counted. Not thread-safe.
class Reservations {
 public:
  void Add(int64_t bytes, std::shared_ptr<Event> end) {
    std::erase_if(held_, [](const Held& held) { return held.end->is_set(); });
    held_.push_back({bytes, std::move(end)});
  }

  int64_t Largest() const {
    int64_t largest = 0;
    for (const Held& held : held_) largest = std::max(largest, held.current());
    return largest;
  }

  int64_t Total() const {
    int64_t total = 0;
    for (const Held& held : held_) total += held.current();
    return total;
  }

  // Returns the end of the oldest program that is still running, or null.
  std::shared_ptr<Event> NextEnd() const {
    const auto oldest = std::ranges::find_if(held_, &Held::current);
    return oldest == held_.end() ? nullptr : oldest->end;
  }

 private:
  struct Held {
    int64_t current() const { return end->is_set() ? 0 : bytes; }

    int64_t bytes;
    std::shared_ptr<Event> end;
  };

  std::vector<Held> held_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_RESERVATIONS_H_
