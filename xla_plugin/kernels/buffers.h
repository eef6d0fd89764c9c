#ifndef XLA_PLUGIN_KERNELS_BUFFERS_H_
#define XLA_PLUGIN_KERNELS_BUFFERS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "xla_plugin/kernels/memory.h"
#include "xla_plugin/kernels/place.h"
#include "xla_plugin/kernels/semaphore.h"

namespace pocketpod::kernels {

inline constexpr int64_t kSemaphoreBits = 32;

struct BufferSpec {
  std::string name;
  int64_t elements = 0;
  int64_t element_bits = 0;
  uint64_t poison = 0;
  bool holds_semaphores = false;
  // An operand or a result belongs to a device, and outlives the kernel. Each core has its own
  // instance of any other buffer.
  bool is_operand = false;
};

// One core's or one device's copy of a buffer.
struct Instance {
  Memory memory;
  std::vector<Semaphore> semaphores;
  DmaEnds sources;
  DmaEnds destinations;
  // This is set while an output block holds leftovers in place of what an earlier visit wrote.
  bool is_stale = false;
};

// All memory of a kernel's run. An instance is allocated when it is first used.
class Buffers {
 public:
  explicit Buffers(const Mesh& mesh) : mesh_(mesh) {}

  // A buffer that has been declared stays as it is.
  void Declare(int64_t buffer, BufferSpec spec);

  const BufferSpec& spec(int64_t buffer) const { return buffers_.at(buffer).spec; }
  Instance& Find(int64_t buffer, int64_t core);

  // Import and Export copy a buffer from and to an array that has a row for each device. In that
  // array, an element of under 8 bits has its own byte.
  void Import(int64_t buffer, std::span<const uint8_t> rows);
  void Export(int64_t buffer, std::span<uint8_t> rows);

  // Notes that cores reach into each other's instances. A neighbour may then be ahead, and use an
  // instance before its owner has entered the buffer's scope.
  void MarkShared(int64_t buffer) { buffers_.at(buffer).is_shared = true; }
  bool IsShared(int64_t buffer) const { return buffers_.at(buffer).is_shared; }

  void Free(int64_t buffer, int64_t core) { buffers_.at(buffer).instances.at(core).reset(); }

  // RequireZero faults if one core's instance of the buffer has a semaphore that is not zero.
  // RequireAllZero does so for all cores, and for all buffers that are not operands or results.
  void RequireZero(int64_t buffer, int64_t core) const;
  void RequireAllZero() const;

  // Returns a name such as "sems[1]".
  std::string SemaphoreName(int64_t buffer, int64_t index) const;

 private:
  struct Buffer {
    BufferSpec spec;
    std::vector<std::unique_ptr<Instance>> instances;
    bool is_shared = false;
  };

  const Mesh& mesh_;
  std::map<int64_t, Buffer> buffers_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_BUFFERS_H_
