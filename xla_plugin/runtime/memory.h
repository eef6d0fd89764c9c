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

// JAX's names for them, in the same order.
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
// A device runs one program at a time, and an allocation would wait for that to end. So whether
// there is room goes by the arrays alone, and never by how far the programs have got.
class MemoryAccount {
 public:
  explicit MemoryAccount(std::optional<int64_t> limit) { stats_.bytes_limit = limit; }

  std::optional<int64_t> limit() const { return stats_.bytes_limit; }
  int64_t array_bytes() const;
  bool HasRoom(int64_t bytes) const { return !limit() || array_bytes() + bytes <= *limit(); }

  // Returns what the arrays take now.
  int64_t Charge(int64_t bytes);
  void Release(int64_t bytes);

  // A program's temporaries, on top of the arrays that are there now.
  void ChargeUntil(int64_t bytes, std::shared_ptr<Event> end);

  // Forgets the past: what is live now becomes the peak.
  void ResetPeak();

  MemoryStats stats() const;

 private:
  mutable std::mutex mutex_;
  MemoryStats stats_;  // Without temporaries in bytes_in_use.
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
  // The device's place among the topology's sites.
  int device_index() const { return device_index_; }
  int device_id() const { return device_id_; }
  MemoryKind kind() const { return kind_; }
  MemoryAccount& account() { return account_; }

  // Dense, and unique within the client.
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
