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

// The memory of the machine that we really run on. Linux grants more than it has, and kills the
// process when the pages are touched, so we have to ask first.
class MachineMemory {
 public:
  // Asking takes some system calls. So it is done once for this many bytes, and never for few.
  static constexpr int64_t kStepBytes = int64_t{128} << 20;
  static constexpr int64_t kFewBytes = int64_t{2} << 20;

  // `root` is the folder that has proc/ and sys/.
  explicit MachineMemory(std::string root = "") : root_(std::move(root)) {}

  // What this process can still get, by the kernel's estimate and the limits of its cgroups.
  int64_t Available() const;

  // Throws unless there is room for `what`, or will be once the running programs have ended.
  void Require(int64_t bytes, std::string_view what);

  // The end of a running program that one of `bytes` has to wait for, or null.
  std::shared_ptr<Event> NextDependency(int64_t bytes) const;

  // A program has started, which may not have touched its memory yet. Nothing must wait for one
  // that `may_block`, since that may be waiting for a callback's own programs.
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
