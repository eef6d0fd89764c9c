#ifndef XLA_PLUGIN_RUNTIME_MEMORY_H_
#define XLA_PLUGIN_RUNTIME_MEMORY_H_

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/reservations.h"

namespace pocketpod {

class Runtime;

enum class MemoryKind : uint8_t { kDevice, kPinnedHost, kUnpinnedHost };

// JAX's names for the memory kinds, in the enum's order.
inline constexpr std::array<std::string_view, 3> kMemoryKindNames = {"device", "pinned_host",
                                                                     "unpinned_host"};

inline std::string_view Name(MemoryKind kind) {
  return kMemoryKindNames[static_cast<size_t>(kind)];
}

MemoryKind MemoryKindNamed(std::string_view name);

struct MemoryStats {
  int64_t bytes_in_use = 0;
  int64_t peak_bytes_in_use = 0;
  int64_t num_allocs = 0;
  int64_t largest_alloc_size = 0;
  std::optional<int64_t> bytes_limit;
};

// Counts what one memory of the real pod would hold, whatever storage its buffers share here.
//
// A device runs one program at a time, and an allocation would wait for that to end. So HasRoom
// counts only arrays, and never depends on how far the programs have got.
class MemoryAccount {
 public:
  explicit MemoryAccount(std::optional<int64_t> limit) { stats_.bytes_limit = limit; }

  std::optional<int64_t> limit() const { return stats_.bytes_limit; }
  int64_t array_bytes() const;
  bool HasRoom(int64_t bytes) const { return !limit() || array_bytes() + bytes <= *limit(); }

  // Adds an array of `bytes`, and returns the total size of all arrays.
  int64_t Charge(int64_t bytes);
  void Release(int64_t bytes);

  // Charges a program's temporaries until `end`, on top of the current arrays.
  void ChargeUntil(int64_t bytes, std::shared_ptr<Event> end);

  // Resets the peak to the current use, and the allocation counters to zero.
  void ResetPeak();

  MemoryStats stats() const;

 private:
  mutable std::mutex mutex_;
  MemoryStats stats_;  // Its bytes_in_use excludes temporaries.
  Reservations temporaries_;
};

// One kind of memory of one device.
class Memory {
 public:
  Memory(Runtime& runtime, int device_index, int device_id, MemoryKind kind,
         std::optional<int64_t> limit)
      : runtime_(runtime),
        device_index_(device_index),
        device_id_(device_id),
        kind_(kind),
        account_(limit) {}

  Runtime& runtime() const { return runtime_; }
  // Returns the device's index among the topology's sites.
  int device_index() const { return device_index_; }
  int device_id() const { return device_id_; }
  MemoryKind kind() const { return kind_; }
  MemoryAccount& account() { return account_; }

  // Returns an id that is unique within the client. The ids count up from zero without gaps.
  int id() const { return Id(device_index_, kind_); }
  static int Id(int device_index, MemoryKind kind) {
    return (device_index * static_cast<int>(kMemoryKindNames.size())) + static_cast<int>(kind);
  }

 private:
  Runtime& runtime_;
  int device_index_;
  int device_id_;
  MemoryKind kind_;
  MemoryAccount account_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_MEMORY_H_
