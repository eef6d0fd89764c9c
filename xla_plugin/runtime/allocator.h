#ifndef XLA_PLUGIN_RUNTIME_ALLOCATOR_H_
#define XLA_PLUGIN_RUNTIME_ALLOCATOR_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "xla_plugin/runtime/machine_memory.h"

namespace pocketpod {

// A block of uninitialized memory that the plugin owns.
using Block = std::shared_ptr<std::byte>;

// Hands out blocks that XLA:CPU can read in place, which takes 64-byte alignment.
//
// Faulting fresh pages in costs more than filling them. So large blocks get huge pages, and a few
// are kept when they are freed, for the next batch of the same size.
class Allocator : public std::enable_shared_from_this<Allocator> {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kLargeBytes = size_t{2} << 20;
  static constexpr size_t kMaxKeptBytes = size_t{64} << 20;

  // Throws if this machine has no room.
  Block Allocate(size_t bytes);

  MachineMemory& machine() { return machine_; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Mapping Take(size_t bytes);
  void Keep(Mapping mapping);

  MachineMemory machine_;
  std::mutex mutex_;
  std::deque<Mapping> kept_;  // The oldest comes first.
  size_t kept_bytes_ = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_ALLOCATOR_H_
