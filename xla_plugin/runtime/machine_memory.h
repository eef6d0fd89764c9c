#ifndef XLA_PLUGIN_RUNTIME_MACHINE_MEMORY_H_
#define XLA_PLUGIN_RUNTIME_MACHINE_MEMORY_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/reservations.h"

namespace pocketpod {

// Tracks the memory of the machine that we really run on. Linux grants more than it has, and kills
// the process when the pages are touched, so we have to check before allocating.
class MachineMemory {
 public:
  // A check takes several system calls, so one is made only for every kStepBytes requested.
  // Requests below kFewBytes are not counted.
  static constexpr int64_t kStepBytes = int64_t{128} << 20;
  static constexpr int64_t kFewBytes = int64_t{2} << 20;

  // `root` is the folder that has proc/ and sys/.
  explicit MachineMemory(std::string root = "") : root_(std::move(root)) {}

  // Returns the bytes that this process can still get, by the kernel's estimate and cgroup limits.
  int64_t Available() const;

  // Throws unless there is room for `what`, or will be once the running programs have ended.
  void Require(int64_t bytes, std::string_view what);

  // Returns the end of a running program that a new one of `bytes` must wait for, or null.
  std::shared_ptr<Event> NextDependency(int64_t bytes) const;

  // Reserves `bytes` until `end` for a started program, which may not have touched them yet. No
  // launch waits for a program that `may_block`, as that may be waiting for a callback's launches.
  void Occupy(int64_t bytes, std::shared_ptr<Event> end, bool may_block);

 private:
  int64_t Occupied() const;

  std::string root_;
  std::atomic<int64_t> unchecked_bytes_ = 0;
  mutable std::mutex mutex_;
  Reservations running_;
  Reservations blocking_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_MACHINE_MEMORY_H_
