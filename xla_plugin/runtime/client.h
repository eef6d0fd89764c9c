#ifndef XLA_PLUGIN_RUNTIME_CLIENT_H_
#define XLA_PLUGIN_RUNTIME_CLIENT_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "xla_plugin/runtime/address_index.h"
#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/device_ownership.h"
#include "xla_plugin/runtime/memory.h"
#include "xla_plugin/runtime/runtime.h"
#include "xla_plugin/topology/topology.h"

namespace pocketpod {

// An attached pod. It owns the devices' memories and creates buffers in them. A device is
// identified by its index among the topology's sites.
class Client {
 public:
  struct Limits {
    // The HBM capacity of each device.
    std::optional<int64_t> hbm_bytes = std::nullopt;
    // The size of the largest upload whose values dry mode keeps.
    std::optional<int64_t> dry_bytes = std::nullopt;
  };

  Client(Runtime& runtime, std::shared_ptr<const Topology> topology, const Limits& limits);

  Runtime& runtime() const { return runtime_; }
  const Topology& topology() const { return *topology_; }
  const std::shared_ptr<const Topology>& shared_topology() const { return topology_; }

  const DeviceOwnership& ownership() const { return ownership_; }
  // Throws if this process has the whole pod.
  LaunchSequencer& sequencer() const;

  Memory& memory(int device_index, MemoryKind kind = MemoryKind::kDevice) {
    return memories_[Memory::Id(device_index, kind)];
  }

  int IndexOfDevice(int id) const;

  // Copies the values before it returns. JAX uploads a replicated array once for each device, and
  // those buffers share one storage.
  std::unique_ptr<Buffer> Upload(const StridedArray& array, const Shape& shape, Memory& memory);

  std::unique_ptr<Buffer> Zeros(const Shape& shape, Memory& memory);

  // Returns a buffer that passes `error` on to whatever depends on it.
  static std::unique_ptr<Buffer> Poisoned(const Status& error, const Shape& shape, Memory& memory);

  // Send and Receive are the two ends of a copy between devices of different hosts.
  void Send(std::span<const Buffer* const> buffers, int to_device);
  std::vector<std::unique_ptr<Buffer>> Receive(std::vector<Shape> shapes, int from_device,
                                               Memory& memory);

 private:
  bool IsTooBigToKeep(const Shape& shape) const;
  ShardRef UncomputedShard(const Shape& shape, bool is_part_of_large = false);

  // Returns a copy of `array`, reusing one that an earlier upload made if it can.
  ShardRef Store(const StridedArray& array, const Shape& shape);

  Runtime& runtime_;
  std::shared_ptr<const Topology> topology_;
  Limits limits_;
  std::shared_ptr<LaunchSequencer> sequencer_;
  DeviceOwnership ownership_;
  std::deque<Memory> memories_;
  std::unordered_map<int, int> index_of_id_;
  AddressIndex uploads_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_CLIENT_H_
