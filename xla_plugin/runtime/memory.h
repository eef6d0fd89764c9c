#ifndef XLA_PLUGIN_RUNTIME_MEMORY_H_
#define XLA_PLUGIN_RUNTIME_MEMORY_H_

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>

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
class Ledger {
 public:
  explicit Ledger(std::optional<int64_t> limit) { stats_.bytes_limit = limit; }

  void Charge(int64_t bytes);
  void Release(int64_t bytes);

  // Forgets the past: what is live now becomes the peak.
  void ResetPeak();

  MemoryStats stats() const;

 private:
  mutable std::mutex mutex_;
  MemoryStats stats_;
};

// One kind of memory of one device.
class Memory {
 public:
  Memory(Runtime& runtime, int device_index, MemoryKind kind, std::optional<int64_t> limit)
      : runtime_(runtime), device_index_(device_index), kind_(kind), ledger_(limit) {}

  Runtime& runtime() const { return runtime_; }
  // The device's place among the topology's sites.
  int device_index() const { return device_index_; }
  MemoryKind kind() const { return kind_; }
  Ledger& ledger() { return ledger_; }

  // Dense, and unique within the client.
  int id() const { return Id(device_index_, kind_); }
  static int Id(int device_index, MemoryKind kind) {
    return (device_index * static_cast<int>(kMemoryKindNames.size())) + static_cast<int>(kind);
  }

 private:
  Runtime& runtime_;
  int device_index_;
  MemoryKind kind_;
  Ledger ledger_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_MEMORY_H_
