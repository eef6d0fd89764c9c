#ifndef XLA_PLUGIN_KERNELS_OPERATIONS_H_
#define XLA_PLUGIN_KERNELS_OPERATIONS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "xla_plugin/kernels/machine.h"
#include "xla_plugin/kernels/pipeline.h"
#include "xla_plugin/kernels/random.h"

namespace pocketpod::kernels {

// What compiled code asks of the machine. pocketpod/tpu/kernels/machine.py writes these calls.
// Users save programs that have them, so an operation's name and words must keep their meaning.
struct Call {
  std::string_view operation;
  // This is the source line, or for a declaration the buffer's name.
  std::string_view text;
  // The operation's integers, views and flags, one after another.
  std::vector<int64_t> words;
  std::span<const uint8_t> data;
  std::vector<std::span<uint8_t>> results;
};

void ClearResults(const Call& call);

// One run of a kernel, from its first call to its last.
class Run {
 public:
  // `axis_names` has a line for each axis of the mesh.
  Run(std::string_view axis_names, std::span<const int64_t> words);

  // After the first fault, calls do nothing and return zeros, so that the compiled code comes to
  // its end. The operation "finish" returns the text of that fault, padded with zeros.
  void Apply(const Call& call);

 private:
  Status Attempt(const Call& call);

  Machine machine_;
  // These have an entry for each core.
  std::vector<Pipeline> pipelines_;
  std::vector<Generator> generators_;
  std::string fault_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_OPERATIONS_H_
