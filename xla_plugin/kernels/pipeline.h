#ifndef XLA_PLUGIN_KERNELS_PIPELINE_H_
#define XLA_PLUGIN_KERNELS_PIPELINE_H_

#include <cstdint>
#include <map>
#include <vector>

#include "xla_plugin/kernels/machine.h"
#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

enum class BlockRole : uint8_t {
  kInput,
  kOutput,
  // The kernel may come back to a block of this output, and read it through the aliased input.
  kAliasedOutput,
  // The pipeline reads a block of this output back when the kernel comes back to it.
  kRevisitedOutput,
};

// The part of an array that a grid step works on.
struct Block {
  BlockRole role;
  // All of the buffer in which the kernel sees the block, and where the block lies in its array.
  View buffer;
  View window;
  std::vector<int64_t> index;
  // The number of indices that are in bounds, in each dimension.
  std::vector<int64_t> counts;
};

// One core's walk over the grid of a pallas_call, with the copies of its blocks.
class Pipeline {
 public:
  explicit Pipeline(Machine& machine) : machine_(machine) {}

  // Moves to the next step between `begin` and `end`, the last axis being the fastest. If there is
  // none, it writes the last blocks back and returns false.
  bool Advance(const std::vector<int64_t>& begin, const std::vector<int64_t>& end);

  // Makes `block` the one in its buffer. As on a TPU, nothing is copied if it already is.
  void Select(Block block);

 private:
  struct Slot {
    Block block;
    // For each output block that has been visited, the grid step in which that began.
    std::map<std::vector<int64_t>, std::vector<int64_t>> visits;
  };

  void RequireInBounds(const Block& block);
  void Fetch(const Block& block);
  void WriteBack(const Block& block);

  Machine& machine_;
  bool has_begun_ = false;
  std::map<int64_t, Slot> slots_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_PIPELINE_H_
